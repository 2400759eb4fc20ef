"""A sample of the sweep that `make test-models` runs whole."""

import pytest

pytest.importorskip("transformers")

from engines.sweep.compare import compare

SAMPLE = {
    "splinter": "equal",  # an encoder with no is_causal
    "nllb-moe": "equal",  # a decoder that is causal by its mask alone, and cross attention
    "gemma4_text": "equal",  # slices its masks for logits_to_keep
    "recurrent_gemma": "equal",  # carries padding into real tokens
    "modernbert": "equal",  # a window on both sides
    "clip": "equal",  # two towers
    "t5": "refused: position_bias",
}
UNPACKABLE = ["recurrent_gemma"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", SAMPLE)
def test_an_architecture_equals_eager_or_is_refused_by_name(model_type):
    assert set(compare(model_type).values()) == {
        SAMPLE[model_type],
        *(["unpackable"] if model_type in UNPACKABLE else []),
    }
