"""The layers and their tables."""

import copy
import math

import pytest
import torch

from opreg import ConfigError, InvalidInputError, MRotaryEmbedding, RotaryEmbedding, get_rope, reshape_and_cache


def scaled(max_position=64, base=10000, table_length=None, **rule):
    return get_rope(
        64, rotary_dim=64, max_position=max_position, base=base, rope_scaling=rule, table_length=table_length
    )


def frequencies(layer):
    cos, sin = layer.cos_sin_cache[1].double().chunk(2)
    return torch.atan2(sin, cos)


def test_the_table_holds_cosines_then_sines():
    expected = [math.cos(3), math.cos(0.03), math.sin(3), math.sin(0.03)]
    assert RotaryEmbedding(8, 4, 5, 10000).cos_sin_cache[3].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("rule", "multiplier"),
    [
        ({"type": "yarn"}, 1.27726),
        ({"type": "yarn", "mscale": 1, "mscale_all_dim": 1}, 1),
        ({"type": "yarn", "mscale": 0.5}, 1.27726),
        ({"type": "deepseek_yarn", "mscale": 0.5}, 1.13863),
        ({"type": "yarn", "attention_factor": 2}, 2),
    ],
)
def test_yarns_multiplier(rule, multiplier):
    assert scaled(factor=16, **rule).cos_sin_cache[0, 0].item() == pytest.approx(multiplier, abs=1e-5)


def test_yarn_without_truncation_ramps_between_fractions():
    yarn = scaled(4096, 150000, 2, type="yarn", factor=32, truncate=False)
    slowed = (1 - frequencies(yarn) / frequencies(scaled(base=150000))) / (1 - 1 / 32)
    torch.testing.assert_close(
        slowed, ((torch.arange(32.0).double() - 8.0928) / (17.3980 - 8.0928)).clamp(0, 1), rtol=0, atol=1e-4
    )


def test_a_scaled_table_reaches_its_stretch_and_its_length_changes_no_angle():
    rule = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    table = scaled(**rule).cos_sin_cache
    assert len(table) == 256
    assert torch.equal(scaled(table_length=1000, **rule).cos_sin_cache[:256], table)


def test_lower_precision_around_the_layer_leaves_the_angles_alone():
    layer, inputs = RotaryEmbedding(64, 64, 300, 10000), (torch.tensor([256, 257]), torch.ones(2, 64), None)
    expected = layer.forward_native(*inputs)[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer.to(torch.bfloat16)(*inputs)[0], expected)
        assert torch.equal(RotaryEmbedding(64, 64, 301, 10000)(*inputs)[0], expected)


def test_equal_layers_share_a_table_outside_the_state_dict():
    layer = scaled()
    assert layer.cos_sin_cache is scaled().cos_sin_cache is copy.deepcopy(layer).cos_sin_cache
    assert not layer.state_dict()


def test_a_layer_built_on_meta_gets_its_table_on_a_real_device(device):
    with torch.device("meta"):
        layer = scaled()
    assert torch.equal(layer.to_empty(device=device).cos_sin_cache.cpu(), scaled().cos_sin_cache)


def test_mrope_on_text_equals_rope():
    layer, inputs = scaled(mrope_section=[8, 12, 12], mrope_interleaved=True), (torch.randn(5, 64), None)
    assert isinstance(layer, MRotaryEmbedding)
    assert torch.equal(layer(torch.arange(5).expand(3, 5), *inputs)[0], scaled()(torch.arange(5), *inputs)[0])


def test_a_table_of_ten_million_positions_is_allowed_and_an_absurd_one_is_refused_unallocated():
    with torch.device("meta"):
        assert len(RotaryEmbedding(128, 128, 10_485_760, 5e5).cos_sin_cache) == 10_485_760
    with pytest.raises(ConfigError, match="max_position asks for a table of 1,000,000,000,000 positions"):
        scaled(10**12)


def test_bad_offsets_and_a_cache_that_is_not_stacked_are_refused():
    rows, positions = torch.ones(2, 1, 64), torch.arange(2)
    with pytest.raises(InvalidInputError, match="offsets must be integers"):
        scaled()(positions, rows, None, torch.ones(3, dtype=torch.long))
    with pytest.raises(InvalidInputError, match=r"\[2, blocks, H, block_size, D\]"):
        reshape_and_cache(rows, rows, torch.zeros(4, 1, 16, 64), positions)
