"""What the `cuda` and `cpp` backends share: building on first use, and how their kernels are called."""
