"""opreg as the attention of transformers' models. `opreg.transformers` is its public name."""
