"""opreg inside transformers' models. `opreg.transformers` is its public name.

`adapter` switches a model, and `layers` swaps its norms and gates. Then, in the order of a forward pass:

1. transformers asks `masks` for a mask. `ranges` reads it as a range of keys for each query, and `plan` turns those
   into the arguments of one call. The model gets a `lazy_mask`, which carries that plan.
2. Each layer calls `attention`, or else `fallback` or `batching`. `options` says what the layer asks for, and `memo`
   finds the plan of its mask. `padding`, `blind` and `varlen` hold the special cases.
"""
