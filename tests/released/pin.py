"""Saves what this version's users may store or rely on into `tests/data/release-VERSION`. Run it once, at a release:

PYTHONPATH=tests .venv/bin/python -m released.pin
"""

import json
import shutil
from pathlib import Path

import torch
import transformers
from torch import nn

import opreg
from opreg import PagedBatch, RotaryEmbedding, registry
from opreg.runtime.dispatch.state import state
from released.surface import surface
from support import DATA, python

ORIGINAL = {"original_max_position_embeddings": 16}
LATENT = {"factor": 4, "mscale": 0.7, "mscale_all_dim": 1.3} | ORIGINAL
LISTS = {"short_factor": [1, 1.5, 2, 2.5], "long_factor": [2, 3, 5, 8]} | ORIGINAL
RULES = {
    "default": None,
    "linear": {"rope_type": "linear", "factor": 2},
    "dynamic": {"rope_type": "dynamic", "factor": 2},
    "dynamic, within the trained length": {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 32},
    "dynamic, beyond its factor": {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 8},
    "dynamic with alpha": {"rope_type": "dynamic", "alpha": 1000},
    "yarn": {"rope_type": "yarn", "factor": 4} | ORIGINAL,
    "deepseek_yarn": {"rope_type": "deepseek_yarn"} | LATENT,
    "llama3": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4} | ORIGINAL,
    "longrope": {"rope_type": "longrope"} | LISTS,
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    "mrope": {"mrope_section": [2, 1, 1]},
    "interleaved mrope": {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
    "axial": {"rope_type": "axial"},
}
CONFIG = {"hidden_size": 16, "num_attention_heads": 2, "head_dim": 8, "max_position_embeddings": 32, "rope_theta": 100}
CONFIGS = {
    "a config with dynamic NTK": {"model_type": "llama", "rope_scaling": RULES["dynamic"]},
    "a config with LongRoPE": {"model_type": "phi3", "rope_scaling": RULES["longrope"]} | ORIGINAL,
    "DeepSeek's config": {
        "model_type": "deepseek_v3",
        "qk_rope_head_dim": 8,
        "rope_scaling": {"type": "yarn"} | LATENT,
    },
    "Ministral 3's config": {"model_type": "ministral3", "rope_scaling": {"type": "yarn"} | LATENT},
}
TABLES = {"assigned": torch.clone, "buffer": nn.Buffer, "parameter": nn.Parameter}
MODEL = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "initializer_range": 0.3}


def layers():
    def rope(**options):
        return opreg.get_rope(8, **{"rotary_dim": 8, "max_position": 32, "base": 100} | options)

    yield from ((name, rope(rope_scaling=rule)) for name, rule in RULES.items())
    for name, keys in CONFIGS.items():
        yield name, RotaryEmbedding.from_config(CONFIG | keys, max_position=32)
    yield "short longrope", rope(max_position=16, rope_scaling=RULES["longrope"])
    yield "bfloat16", rope(dtype=torch.bfloat16)
    yield "partial GPT-J, with a table_length", rope(rotary_dim=4, is_neox_style=False, table_length=20)
    for name, wrap in TABLES.items():
        layer = rope()
        layer.cos_sin_cache = wrap(layer.cos_sin_cache.flip(0))
        yield name, layer


def with_results(layer):
    axes = {"RotaryEmbedding": (), "MRotaryEmbedding": (3,), "AxialRotaryEmbedding": (2,)}[type(layer).__name__]
    arguments = torch.randint(16, (*axes, 5)), torch.randn(5, 16), torch.randn(5, 8)
    arguments = arguments[0], *(x.to(layer.cos_sin_cache.dtype) for x in arguments[1:])
    return layer, repr(layer), layer.cos_sin_cache.clone(), arguments, layer.forward_native(*arguments)


def operators():
    for name, spec in state.catalog.specs().items():
        yield from ((name, backend) for backend in (None, "reference"))
        for backend in state.catalog.backends():
            yield from ((name, backend, each.variant) for each in state.catalog.variants(spec, backend))


def used(batch, tokens):
    query, cache = torch.randn(tokens, 2, 8), torch.randn(4, 4, 1, 8)
    return batch, query, cache, opreg.paged_attention(query, cache, cache, batch)


def pickles():
    made = dict(layers())
    return {
        "layers": {name: with_results(layer) for name, layer in made.items()},
        "softmax_multipliers": {name: layer.softmax_multiplier for name, layer in made.items()},
        "operators": {
            key: registry.get(**dict(zip(("op", "backend", "variant"), key, strict=False))) for key in operators()
        },
        "batch": used(PagedBatch.from_lists([[3, 1], [2]], [7, 3]), 2),
        "batch of prompts": used(PagedBatch.from_lists([[3, 1], [2]], [7, 3], [1, 3]), 4),
    }


def models():
    """Between them, they have each kind of module that `apply` swaps."""
    for family, fallback in (("phi3", False), ("gemma2", True)):
        config = transformers.AutoConfig.for_model(family, **MODEL, bos_token_id=1, eos_token_id=2)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        inputs = {"input_ids": torch.randint(16, (2, 5)), "attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])}
        logits = model(**inputs).logits
        yield family, (opreg.transformers.apply(model, fallback=fallback), inputs, logits)


@torch.no_grad()
def pin(folder):
    folder.mkdir()
    torch.manual_seed(0)
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(surface().items()))
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    torch.save(pickles(), folder / "pickles.pt")
    torch.save(dict(models()), folder / f"transformers-{transformers.__version__}.pt")
    plugin = Path(opreg.__file__).parents[1] / "examples" / "plugin"
    shutil.copytree(plugin, folder / "plugin", ignore=shutil.ignore_patterns("__pycache__", "build", "*.egg-info"))
    calls = "--device=cpu", "--op=rope", "--op=rms_norm", "--dtype=float32", "--dtype=bfloat16", "--tokens=1,64"
    python("-m", "opreg", "tune", *calls, "--output", folder / "profile.toml").check_returncode()


if __name__ == "__main__":
    pin(DATA / f"release-{opreg.__version__}")
