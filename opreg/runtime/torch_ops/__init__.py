"""Calls that torch must see: its compiler, autograd, transforms and DTensors."""
