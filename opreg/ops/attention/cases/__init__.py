"""The parity cases, and the call that a model makes, in one module for each operator."""
