"""The whole vLLM engine with the plug-in, against the same engine without. `make test-vllm-engine` runs it."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from heapq import nlargest

import pytest
import torch

from engines.vllm_plugin import models
from support import ROOT

SMALL = {"max_num_batched_tokens": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**27}
SMALL |= {"gpu_memory_utilization": 0.01}
GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL"}}  # of mixed batches too, where a backend can
N_GRAMS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}}
# The family, the engine's options, the difference allowed in a logprob, and operators that `cuda` must have served.
RUNS = {
    "llama, compiled": ("llama", {}, 0.03, "paged_attention kv_cache_write rms_norm act_and_mul"),
    "qwen3, compiled, n-grams": ("qwen3", N_GRAMS, 0.03, "paged_attention rope add_rms_norm"),
    "qwen3, float8": (
        "qwen3",
        {"enforce_eager": True, "kv_cache_dtype": "fp8", "dtype": "bfloat16"},
        0.6,
        "paged_attention",
    ),
    "gemma2": ("gemma2", GRAPHS, 0.15, "paged_attention rope add_rms_norm act_and_mul"),
    "qwen2_vl": ("qwen2_vl", GRAPHS, 0.03, "mrope"),
    "deepseek, n-grams": ("deepseek", GRAPHS | N_GRAMS, 0.03, "attention paged_attention mla_cache_write rope"),
}


def run(switch, options, folder):
    environment = os.environ | models.ENVIRONMENT | {"VLLM_USE_OPREG": switch, "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    result = folder / f"{switch}.json"
    command = [sys.executable, "-m", "engines.vllm_plugin.engine", json.dumps(options), result]
    with (log := result.with_suffix(".log")).open("w") as file:
        done = subprocess.run(command, cwd=ROOT / "tests", env=environment, stdout=file, stderr=file, timeout=900)
    assert done.returncode == 0, f"{log}:\n{log.read_text()[-4000:]}"
    return json.loads(result.read_text())


def on_and_off(family, options, folder, only_on=()):
    models.save(family, folder / "model")
    options = models.engine_options(family) | SMALL | options | {"model": str(folder / "model")}
    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, "10", [options | dict(only_on), options], [folder] * 2))


def count_agreeing(ours, theirs, tolerance):
    """Steps are compared until the tokens part, which they may only where vLLM finds the two nearly tied."""
    for step, (own, other) in enumerate(zip(ours["logprobs"], theirs["logprobs"], strict=True)):
        likeliest = set(nlargest(5, own, key=own.get)) & set(nlargest(5, other, key=other.get))
        assert max(abs(own[token] - other[token]) for token in likeliest) < tolerance
        if (token := ours["tokens"][step]) != theirs["tokens"][step]:
            assert max(other.values()) - other[str(token)] < tolerance
            return step
    return len(ours["tokens"])


@pytest.mark.parametrize("name", RUNS)
def test_greedy_tokens_and_logprobs_are_vllms_own(name, tmp_path):
    family, options, tolerance, operators = RUNS[name]
    on, off = on_and_off(family, options, tmp_path)
    agreeing = [count_agreeing(*pair, tolerance) for pair in zip(on["answers"], off["answers"], strict=True)]
    print(name, "agreeing tokens:", agreeing, on["served"])
    assert sum(agreeing) >= 24
    assert on["answers"][-1]["cached"] >= 256
    assert set(on["served"]) >= {f"{op} cuda" for op in operators.split()}
    assert off["served"] == []


@pytest.mark.parametrize(
    ("cache", "tolerance"), [("int8_per_token_head", 0.1), ("k8v4", 1), ("int4_per_token_head", 2)]
)
def test_a_small_cache_stays_near_vllms_own_16_bits(cache, tolerance, tmp_path):
    on, off = on_and_off("qwen3", GRAPHS, tmp_path, {"kv_cache_dtype": cache})
    agreeing = [count_agreeing(*pair, tolerance) for pair in zip(on["answers"], off["answers"], strict=True)]
    print(cache, "agreeing tokens:", agreeing)
    assert sum(agreeing) >= 8
    assert on["answers"][-1]["cached"] >= 256
    assert {"kv_cache_write cuda", "paged_attention cuda"} <= set(on["served"])


def test_qwen3_5_keeps_vllms_recurrent_kernels_beside_opregs_attention(tmp_path):
    on, off = on_and_off("qwen3_5", {"compilation_config": {"mode": 0}}, tmp_path)
    assert sum(count_agreeing(*pair, 0.15) for pair in zip(on["answers"], off["answers"], strict=True)) >= 24
    assert "paged_attention cuda" in on["served"] and "gated_delta_rule cuda" not in on["served"]


def test_rollouts_read_their_prefixes_once_and_give_vllms_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    on, off = on_and_off("wide", {"compilation_config": {"mode": 0}, "max_num_seqs": 64, "rollouts": True}, tmp_path)
    agreeing = [count_agreeing(*pair, 0.03) for pair in zip(on["answers"], off["answers"], strict=True)]
    print("agreeing tokens:", agreeing)
    assert sum(agreeing) >= 12 * len(agreeing)
    assert on["shared"]


@pytest.mark.parametrize("family", models.ENCODERS)
def test_an_encoders_embeddings_are_vllms_own(family, tmp_path):
    on, off = on_and_off(family, {"enforce_eager": True, "max_num_batched_tokens": 1024}, tmp_path)
    torch.testing.assert_close(torch.tensor(on["answers"]), torch.tensor(off["answers"]), rtol=0, atol=2e-3)
    assert "attention cuda" in on["served"]


def test_attention_that_is_left_to_vllm_runs_beside_opregs_norms_and_is_logged_once(tmp_path):
    on, off = on_and_off("qwen3", {"enforce_eager": True, "attention_config": {"flash_attn_version": 3}}, tmp_path)
    assert sum(count_agreeing(*pair, 0.03) for pair in zip(on["answers"], off["answers"], strict=True)) >= 24
    assert "add_rms_norm cuda" in on["served"]
    assert not any(each.startswith(("paged_attention", "kv_cache_write")) for each in on["served"])
    assert (tmp_path / "1.log").read_text().count("opreg leaves attention to vLLM") == 1
