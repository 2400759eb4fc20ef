"""Recurrent layers: `causal_conv1d`, `gated_delta_rule` and their `StateBatch`."""
