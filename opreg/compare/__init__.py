"""Checking a foreign implementation from its memory dumps."""
