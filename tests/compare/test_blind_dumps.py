"""A match is reported only for dumps on which a wrong port would have failed."""

import json
import math

import numpy
import pytest
import torch

LLAMA = {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 1024}
COMMAND = ["compare", "rope", "--model-config", "config.json", "--input", "before.npy", "--output", "after.npy"]


def rotated(before, first):
    angles = torch.outer(first + torch.arange(before.shape[2]), 10000 ** -(torch.arange(32).double() / 32))
    x, y = before.double().chunk(2, dim=-1)
    return torch.cat([x * angles.cos() - y * angles.sin(), y * angles.cos() + x * angles.sin()], -1).to(before.dtype)


def rows(*, keep=(), rest=0.0, positions=32):
    """Random where `keep` points, and `rest` elsewhere."""
    before = torch.full((1, 2, positions, 64), rest)
    before[keep] = torch.randn(before.shape)[keep]
    return before


@pytest.fixture
def compare(opreg_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(before, after=None, first=0, **config):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | config))
        numpy.save("before.npy", before.numpy())
        numpy.save("after.npy", (rotated(before, first) if after is None else after).numpy())
        return opreg_command(*COMMAND, "--first-position", first)

    return run


@pytest.mark.parametrize("rest", [0.0, math.nan, math.inf, -math.inf, 1e-42])
@pytest.mark.parametrize("keep", [slice(0), (..., 0, slice(None))], ids=["everywhere", "after position 0"])
def test_values_that_hide_the_rotation_are_refused(compare, keep, rest):
    run = compare(rows(keep=keep, rest=rest))
    assert (run.status, run.out) == (2, "")
    assert "all that they rotate is 0, nearly 0, NaN or infinite" in run.err


def test_position_0_alone_is_refused_but_a_later_one_alone_is_enough(compare):
    assert "only position 0" in compare(rows(positions=1)).err
    assert compare(rows(positions=1), first=5).status == 0


def test_a_rotation_smaller_than_the_dtypes_rounding_is_refused(compare):
    slowest_pair = rows(keep=(..., slice(31, None, 32)), positions=2).half()  # turned by 1.3e-4 radians
    run = compare(slowest_pair)
    assert run.status == 2
    assert "within the tolerance" in run.err


def test_values_only_in_the_lanes_that_are_passed_through_are_refused(compare):
    before = rows(keep=(..., slice(32, None)))
    assert compare(before, before, model_type="phi", partial_rotary_factor=0.5).status == 2


def test_an_empty_dump_is_refused(compare):
    run = compare(rows(positions=0))
    assert run.status == 2
    assert "it has 0 elements" in run.err


def test_a_wrong_result_is_a_mismatch_even_for_an_input_of_zeros(compare):
    assert compare(rows(keep=slice(0)), rows()).status == 1


@pytest.mark.parametrize(
    ("keep", "rest", "warning"),
    [
        ((), 0.0, ""),
        ((0, 1, 3), 0.0, ""),
        (slice(0), 1.0, "the dumps would also match a port in which the lanes are paired as deepseek, not as neox"),
        ((..., slice(0, 8)), 0.0, "24 of 32 frequencies meet no input, and are unchecked"),
        ((0, 0), math.nan, "2048 of the input's 4096 elements are NaN or infinite, and check nothing"),
    ],
    ids=["random", "one token among padding", "ones", "few lanes", "one head of NaN"],
)
def test_dumps_that_show_something_match_and_their_gaps_are_named(compare, keep, rest, warning):
    run = compare(rows(keep=keep, rest=rest))
    assert (run.status, run.err) == (0, warning and f"warning: {warning}\n")


def test_early_positions_cannot_vouch_for_a_scaling_of_the_slow_frequencies(compare):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    run = compare(rows(positions=2).half(), rope_scaling=scaling | {"original_max_position_embeddings": 32768})
    assert run.status == 0
    assert "a port in which the scaling is left out" in run.err


@pytest.mark.parametrize("header", [b"{'descr': '<f4', 'shape': ((((", b"{'descr': '<f4', 'fortran_order': Fa", b""])
def test_a_damaged_npy_header_is_named(compare, opreg_command, tmp_path, header):
    compare(rows())
    (tmp_path / "before.npy").write_bytes(b"\x93NUMPY\x01\x00" + bytes([len(header), 0]) + header)
    run = opreg_command(*COMMAND)
    assert run.status == 2
    assert run.err.startswith("error: before.npy: ")
