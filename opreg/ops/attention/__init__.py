"""Attention, dense and paged."""
