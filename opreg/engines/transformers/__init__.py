"""opreg inside transformers' models. `opreg.transformers` is its public name.

`adapter` switches a model: its `configs`, its `forward` and its `layers`, the last two by a `subclass`. Then, in the
order of a forward pass:

1. `forward` opens a `scope` for each `call` of a model or sub-model. `packing` finds the `sequences` in its rows, and
   refuses them if more than attention connects the tokens of the `language_model`.
2. transformers asks `masks` for a mask. `ranges` reads it as a range of keys for each query, and `plan` turns those
   into the arguments of one call. The model gets a `lazy_mask`, which carries that plan.
3. Each layer calls `attention`, or else `fallback` or `batching`. `options` says what the layer asks for, and `memo`
   finds the plan of its mask. `separation`, `padding`, `fully_masked` and `varlen` hold the special cases.
   A layer with the delta rule calls `recurrent` instead.
"""
