"""RMSNorm: `rms_norm`, `add_rms_norm` and their backward pass."""
