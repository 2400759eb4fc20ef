"""Timing the backends on a model's shapes, and keeping the result as a profile."""
