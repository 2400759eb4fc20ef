"""Every architecture of transformers that can be built small, on opreg against `eager`: `make test-models`."""
