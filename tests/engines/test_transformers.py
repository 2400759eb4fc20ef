"""Models of transformers on opreg's attention, against its eager attention."""

import copy

import pytest
import torch

import opreg
from opreg import InvalidInputError
from opreg.engines.transformers.masks import Packing

transformers = pytest.importorskip("transformers")

TINY = {
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
VISION = {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2, "patch_size": 2}
MODELS = {
    "llama": TINY,
    "gemma2": TINY | {"head_dim": 32, "sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "qwen3": TINY | {"head_dim": 64},
    "gpt_oss": TINY | {"head_dim": 32, "sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 1},
    "qwen2_vl": {
        "text_config": TINY | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
        "vision_config": VISION,
        "image_token_id": 99,
        "vision_start_token_id": 98,
    },
}


def pair(model_type, device="cpu", **keys):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(MODELS[model_type]) | keys)
    kind = transformers.AutoModelForImageTextToText if model_type == "qwen2_vl" else transformers.AutoModelForCausalLM
    eager = kind.from_config(config, attn_implementation="eager").to(device).eval()
    return eager, opreg.transformers.apply(copy.deepcopy(eager))


def batch(padding, device="cpu"):
    mask = torch.ones(3, 11, dtype=torch.long)
    for row, pads in enumerate([0, 4, 9] if padding else []):
        mask[row, slice(pads) if padding == "left" else slice(11 - pads, None)] = 0
    return {"input_ids": (torch.randint(2, 90, (3, 11)) * mask).to(device), "attention_mask": mask.to(device)}


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("model_type", MODELS)
def test_logits_equal_eagers(model_type, padding, device):
    inputs = batch(padding, device)
    with torch.no_grad():
        expected, actual = (
            model(**inputs).logits[inputs["attention_mask"].bool()] for model in pair(model_type, device)
        )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("model_type", MODELS)
def test_greedy_tokens_equal_eagers(model_type, padding, cache, device):
    options = batch(padding, device) | {
        "max_new_tokens": 9,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    expected, actual = (model.generate(**options) for model in pair(model_type, device))
    assert torch.equal(actual, expected)


def test_an_image_passes_through_both_towers():
    tokens = torch.tensor([[5, 98, 99, 99, 99, 99, 7, 8]])
    inputs = {
        "input_ids": tokens,
        "mm_token_type_ids": (tokens == 99).int(),
        "pixel_values": torch.randn(16, 24),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }
    with torch.no_grad():
        expected, actual = (model(**inputs).logits for model in pair("qwen2_vl"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_gradients_equal_eagers():
    inputs, found = batch("right"), []
    for model in pair("gpt_oss"):
        model(**inputs, labels=inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)).loss.backward()
        found.append({name: weight.grad for name, weight in model.model.layers[0].self_attn.named_parameters()})
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-4)


def test_a_real_model_writes_the_same_text(smollm2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32, attn_implementation="eager")
    inputs = tokenizer(["The capital of France is", "One, two,"], padding=True, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    assert torch.equal(opreg.transformers.apply(model).generate(**inputs, max_new_tokens=8, do_sample=False), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_changed_in_place_is_read_anew(mode):
    models, tokens = pair("llama"), torch.arange(2, 7)[None]
    with mode():
        mask = torch.zeros(1, 1, 5, 5)
        models[1](tokens, attention_mask=mask)
        mask += torch.full((5, 5), -torch.inf).triu(1)
        expected, actual = (model(tokens, attention_mask=mask).logits for model in models)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_models_own_mask_is_read_once_for_all_layers(mode, monkeypatch):
    reads, read = [], Packing._read
    monkeypatch.setattr(Packing, "_read", lambda sees: reads.append(sees) or read(sees))
    model = pair("llama")[1]
    with mode():
        model(**batch("left"))
    assert len(reads) == 1


def holed():
    mask = torch.ones(1, 1, 5, 5).tril().bool()
    mask[0, 0, 3, 1] = False
    return mask


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (holed(), "no arbitrary mask"),
        (torch.ones(1, 1, 5, 5).triu().bool(), "no arbitrary mask"),
        (torch.block_diag(torch.ones(2, 2), torch.ones(3, 3)).tril().bool()[None, None], "no arbitrary mask"),
        (torch.rand(1, 1, 5, 5), "no bias"),
        (torch.ones(1, 4, 5, 5).bool(), "one mask for all heads"),
    ],
    ids=["a hole", "the future", "packed sequences", "a bias", "a mask for each head"],
)
def test_a_mask_that_it_cannot_express_is_refused(mask, cause):
    with pytest.raises(InvalidInputError, match=cause):
        pair("llama")[1](torch.arange(5)[None], attention_mask=mask)


def test_dropout_is_refused():
    with pytest.raises(InvalidInputError, match="no dropout"):
        pair("llama", attention_dropout=0.1)[1].train()(torch.arange(5)[None])
