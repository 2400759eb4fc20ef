"""The gate of an MLP: `act_and_mul` and its backward pass."""
