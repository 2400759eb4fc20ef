"""Reading a model's config: its RoPE, its kinds of layer and its vision tower."""
