"""transformers' continuous batching on opreg, against eager's `generate` on each prompt alone."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from engines.tiny import assert_same, pair, transformers
from opreg import InvalidInputError

PROMPTS = [[5, 9, 2], list(range(10, 33)), [7], list(range(40, 50))]


def settings(**options):
    """Small enough that long prompts are prefilled in pieces, beside others' decodes."""
    page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    return {
        "generation_config": transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=64, max_batch_tokens=16, **{page: 4}, **options
        ),
    }


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_generate_batch_gives_eagers_tokens(model_type, device, scratch_registry):
    eager, model = pair(model_type, device)
    prompts = [torch.tensor([prompt], device=device) for prompt in PROMPTS]
    expected = [eager.generate(x, max_new_tokens=8, do_sample=False)[0, x.shape[1] :].tolist() for x in prompts]
    options = {"use_cuda_graph": False} if model_type == "gpt_oss" else {}  # its float32 experts cannot be captured
    results = model.generate_batch(PROMPTS, **settings(**options), progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected
    assert {why.op for why in scratch_registry.report()} >= {"attention"}
    assert_same([eager, model], lambda model: model(prompts[1]).logits)


def test_a_call_with_a_mask_of_its_own_is_refused_while_a_manager_has_the_model():
    model = pair("llama")[1]
    with model.continuous_batching_context_manager(**settings()), pytest.raises(InvalidInputError, match="stop that"):
        model(torch.tensor([[3, 4]]), attention_mask=torch.zeros(1, 1, 2, 2))


def test_a_manager_that_fails_to_start_leaves_the_model_as_it_was():
    model = pair("llama")[1]
    with pytest.raises(TypeError):
        model.init_continuous_batching(no_such_option=1)
    assert model.config._attn_implementation == "opreg"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_batches_on_its_own_and_the_original_is_freed_at_once(clone):
    model = pair("llama")[1]
    twin, original = clone(model), weakref.ref(model)
    gc.disable()
    try:
        del model
        assert original() is None
    finally:
        gc.enable()
    assert twin.init_continuous_batching(**settings()).model is twin
