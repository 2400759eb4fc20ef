"""Scenario 5: checking a foreign DeepSeek-V3 RoPE from its memory dumps."""

import json
import math

import numpy
import pytest
import torch
from safetensors.torch import save_file

YARN = {
    "type": "yarn",
    "factor": 40,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1,
    "mscale_all_dim": 1,
    "original_max_position_embeddings": 4096,
}
CONFIG = {
    "model_type": "deepseek_v3",
    "qk_rope_head_dim": 64,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": YARN,
}
USUAL_MULTIPLIER = 0.1 * math.log(40) + 1


def port(before, *, first=0, factor=40, multiplier=1, angle_dtype=torch.float64, in_place=False):
    """As its author would write it: double angles, and arithmetic in the data's dtype."""
    pair = torch.arange(32, dtype=torch.float64)
    low, high = (64 * math.log(4096 / (turns * 2 * math.pi)) / (2 * math.log(10000)) for turns in (32, 1))
    ramp = ((pair - math.floor(low)) / (math.ceil(high) - math.floor(low))).clamp(0, 1)
    angles = torch.outer(torch.arange(first, first + 1024), 10000 ** (-pair / 32) * (1 - ramp + ramp / factor))
    angles = angles.float().to(angle_dtype).double() if angle_dtype != torch.float64 else angles
    cos, sin = ((wave(angles) * multiplier).float() for wave in (torch.cos, torch.sin))
    x, y, c, s = before[..., ::2], before[..., 1::2], cos.to(before.dtype), sin.to(before.dtype)
    members = [x * c - y * s, y * c + x * s]
    return torch.stack(members, dim=-1).flatten(-2) if in_place else torch.cat(members, dim=-1), cos, sin


@pytest.fixture
def compare(opreg_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*options, dtype=torch.float16, config=CONFIG, spoil=lambda after: None, **mistakes):
        before = torch.randn(1, 1, 1024, 64).to(dtype)
        after, cos, sin = port(before, **mistakes)
        spoil(after)
        for name, tensor in {"before_rope": before, "after_rope": after, "cos": cos, "sin": sin}.items():
            (tmp_path / name).write_bytes(tensor.view(torch.uint8).numpy().tobytes())
        (tmp_path / "config.json").write_text(json.dumps(config))
        dumps = f"--shape 1,1,1024,64 --dtype {str(dtype)[6:]} --input before_rope --output after_rope"
        return opreg_command(*f"compare rope --model-config config.json {dumps}".split(), *options)

    return run


@pytest.mark.parametrize("first", [0, 162000])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_right_port_matches(compare, dtype, first):
    run = compare("--cos", "cos", "--sin", "sin", "--first-position", first, dtype=dtype, first=first)
    assert (run.status, run.out.count(": match")) == (0, 3)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"in_place": True}, "paired as gptj, not as deepseek"),
        ({"factor": 1}, "the scaling is left out"),
        ({"multiplier": USUAL_MULTIPLIER}, "usual multiplier 1.3689 is applied, but"),
        ({"first": 1}, "shifted by +1"),
        ({"first": 777}, "shifted by +777"),
        ({"angle_dtype": torch.float16}, "angles in low precision"),
        ({"factor": 1, "in_place": True}, "the scaling is left out; and the lanes are paired as gptj"),
    ],
)
def test_a_usual_mistake_is_named(compare, mistake, cause):
    run = compare(**mistake)
    assert run.status == 1
    assert cause in run.out


@pytest.mark.parametrize(("power", "cause"), [(0, "is left out"), (2, "is applied twice")])
def test_a_wrong_multiplier_is_named(compare, power, cause):
    config = CONFIG | {"rope_scaling": YARN | {"mscale_all_dim": 0}}
    assert f"the multiplier 1.3689 {cause}" in compare(config=config, multiplier=USUAL_MULTIPLIER**power).out


def test_wrong_tables_are_told_from_a_right_rotation(compare):
    findings = json.loads(compare("--cos", "cos", "--sin", "sin", "--json", factor=1).out)
    assert [finding["matches"] for finding in findings] == [False, False, True]


@pytest.mark.parametrize("value", [9.0, math.nan])
def test_one_wrong_element_is_located(compare, value, tmp_path):
    run = compare("--plot", "errors.png", spoil=lambda after: after[0, 0, 700, 13].fill_(value))
    for words in ("at position 700, head 0, lane 13", "first failing position: 700", "none of the usual mistakes"):
        assert words in run.out
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")


def test_pairing_overrides_the_models(compare):
    assert compare("--pairing", "gptj", in_place=True).status == 0


def test_npy_and_safetensors_describe_themselves(compare, opreg_command):
    compare()
    before = torch.randn(2, 3, 1024, 64).half()
    numpy.save("before.npy", numpy.asfortranarray(before.transpose(1, 2).numpy().astype(">f2")))
    save_file({"after": port(before)[0].transpose(1, 2).contiguous(), "other": before}, "dump.safetensors")
    arguments = "compare rope --model-config config.json --order bshd --input before.npy --output dump.safetensors"
    assert opreg_command(*f"{arguments}:after".split()).status == 0
    assert "it holds 2 tensors" in opreg_command(*arguments.split()).err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--shape 1,1,1000,64", "takes 128000 bytes, but the file has 131072"),
        ("--shape 1,2,1024,32", "32 lanes"),
        ("--shape 1024,64", "batch,heads,positions,lanes"),
        ("--shape 1x1024", "numbers"),
        ("--dtype int8", "unknown dtype"),
        ("--output nowhere", "nowhere: No such file"),
        ("--cos cos", "together"),
        ("--pairing neo", "did you mean 'neox'"),
        ("--model-config cos", "not valid JSON"),
        ("--plot nowhere/errors.png", "cannot write"),
    ],
)
def test_bad_input_is_one_line_and_status_2(compare, options, cause):
    run = compare(*options.split())
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert cause in run.err
