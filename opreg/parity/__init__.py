"""Proof that a backend agrees with the reference."""
