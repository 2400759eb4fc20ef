"""Parity cases and workloads, in one module for each operator."""
