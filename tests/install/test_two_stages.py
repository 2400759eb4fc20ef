"""Kernels that were built in one place serve in another, without a compiler. These are examples/Dockerfile's steps."""

import json
import re
import shutil

import pytest
import torch

from opreg.core import machine
from opreg_cuda import nvcc
from support import ROOT, python

CONFIG = {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
RUN = """
import sys, torch, opreg
from opreg.runtime.tensors import metadata

for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):  # float16 was not built, which must not cost the other
    x = torch.randn(3 + len(opreg.registry.report()), 256, dtype=dtype, device=sys.argv[1])
    opreg.act_and_mul(x)
    opreg.act_and_mul.check(x)
    print(opreg.act_and_mul.explain(x).backend)
print(metadata.read is not metadata.read_in_python)
"""


def first_stage(tmp_path, *options):
    """Builds, moves the folder, and returns the second stage's environment."""
    (step,) = re.findall(r"RUN /venv/bin/opreg (.*)", (ROOT / "examples" / "Dockerfile").read_text())
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    words = re.sub(r"--gpu \w+|/src/config.json", "", step).split()
    arguments = *words, tmp_path / "config.json", *options
    run = python("-m", "opreg", *arguments, OPREG_CACHE_DIR=tmp_path / "kernels", CUDA_VISIBLE_DEVICES="")
    assert run.returncode == 0, run.stderr
    moved = shutil.move(tmp_path / "kernels", tmp_path / "other [kernels]")
    return {"OPREG_CACHE_DIR": moved, "PATH": tmp_path / "empty", "CXX": "", "CUDA_HOME": tmp_path / "empty"}


def explained(gpu, op, tmp_path, environment, *options):
    arguments = "explain", op, "--gpu", gpu, "--model-config", tmp_path / "config.json", "--json", *options
    (why,) = json.loads(python("-m", "opreg", *arguments, **environment).stdout)
    return why


def test_cpp_serves_what_was_built_and_declines_only_the_rest(tmp_path):
    environment = first_stage(tmp_path, "--device", "cpu", "--op", "act_and_mul")
    run = python("-c", RUN, "cpu", **environment)
    assert (run.stdout.split(), run.stderr) == (["cpp", "torch", "cpp", "True"], "")


@pytest.mark.skipif(not nvcc.find(), reason="needs nvcc")
def test_cuda_takes_the_modules_that_were_built_for_its_gpu_and_no_others(tmp_path):
    environment = first_stage(tmp_path, "--gpu", "h100", "--op", "act_and_mul")
    assert explained("h200", "act_and_mul", tmp_path, environment)["backend"] == "cuda"
    assert "has built no module for" in explained("h100", "rms_norm", tmp_path, environment)["rejected"]["cuda"]
    assert re.match(
        "nvcc (not found|needs)", explained("a100", "act_and_mul", tmp_path, environment)["rejected"]["cuda"]
    )


@pytest.mark.gpu
def test_on_a_gpu_the_moved_kernels_run_and_the_missing_compiler_is_named_once(tmp_path):
    sm = machine.gpu_of(torch.device("cuda", 0)).sm
    name = next(name for name, gpu in machine.KNOWN_GPUS.items() if gpu.sm == sm)
    run = python("-c", RUN, "cuda", **first_stage(tmp_path, "--gpu", name, "--op", "act_and_mul"))
    assert run.stdout.split()[::2] == ["cuda", "cuda"], run.stderr
    assert run.stdout.split()[1] != "cuda"
    assert run.stderr.count("in place of 'cuda'") == 1
