"""The layers and their tables."""

import copy
import gc
import io
import math
import pickle
import resource

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from opreg import ConfigError, InvalidInputError, MRotaryEmbedding, RotaryEmbedding, get_rope, reshape_and_cache
from opreg.layers import rotary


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


@pytest.mark.parametrize(
    ("rule", "multiplier"),
    [
        ({"type": "yarn", "mscale": 1, "mscale_all_dim": 1}, 1.87385),  # DeepSeek-V3
        ({"type": "deepseek_yarn", "mscale": 0.707, "mscale_all_dim": 0.707}, 1.58963),  # DeepSeek-V2
        ({"type": "yarn", "mscale": 1}, 1),
        ({"type": "linear"}, 1),
    ],
)
def test_the_softmax_multiplier_follows_from_the_rule_also_in_a_pickle_that_lacks_it(rule, multiplier):
    layer = scaled(factor=40, **rule)
    assert layer.softmax_multiplier == pytest.approx(multiplier, abs=1e-5)
    del layer.softmax_multiplier  # as release 0.1.0 saved it
    assert pickle.loads(pickle.dumps(layer)).softmax_multiplier == pytest.approx(multiplier, abs=1e-5)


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


def test_equal_layers_read_one_table_outside_the_state_dict(device, monkeypatch):
    read = set()
    monkeypatch.setitem(rotary._OPERATORS, "rope", lambda *arguments, inplace: read.add(arguments[4].data_ptr()))
    layers = [scaled().to(device) for _ in range(30)]
    for layer in (*layers, copy.deepcopy(layers[0]), reloaded(layers[0])):
        layer(torch.arange(2), torch.ones(2, 64), None)
    assert len(read) == 1
    assert not layers[0].state_dict()


def load_into(layer):
    layer.register_buffer("cos_sin_cache", layer.cos_sin_cache)
    layer.load_state_dict({"cos_sin_cache": torch.zeros(64, 64)})


@pytest.mark.parametrize(
    "zero",
    [
        lambda layer: layer.cos_sin_cache.zero_(),
        lambda layer: layer.cos_sin_cache.data.zero_(),
        lambda layer: layer.cos_sin_cache.numpy().fill(0),
        lambda layer: setattr(layer.cos_sin_cache, "data", torch.zeros(64, 64)),
        torch.inference_mode()(lambda layer: layer.to("cpu").cos_sin_cache.zero_()),
        load_into,
    ],
    ids=["in place", "data", "NumPy", "data assigned", "inference mode", "state dict"],
)
@pytest.mark.parametrize("others", [0, 1])
def test_a_write_to_a_table_stays_with_its_layer(zero, others, device):
    gc.collect()
    earlier, layer = [scaled(base=77) for _ in range(others)], scaled(base=77)
    zero(layer)
    inputs = torch.zeros(1, dtype=torch.long, device=device), torch.ones(1, 64, device=device), None
    for each in (*earlier, scaled(base=77)):
        assert each.to(device)(*inputs)[0].eq(1).all() and each.cos_sin_cache[0, 0] == 1
    for each in (copy.deepcopy(layer), reloaded(layer), layer):
        assert each.to(device)(*inputs)[0].eq(0).all()


def test_compiled_code_reads_a_shared_table_and_then_the_layers_own():
    layer, _other = scaled(base=78), scaled(base=78)
    read = torch.compile(lambda x: x * layer.cos_sin_cache[0, 0], backend="eager", fullgraph=True)
    assert read(torch.ones(())) == 1
    layer.cos_sin_cache.mul_(3)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert read(torch.ones(())) == 3


def test_a_table_for_which_there_is_no_memory_names_table_length():
    with open("/proc/self/statm") as sizes:  # noqa: PTH123
        used, limits = int(sizes.read().split()[0]) * resource.getpagesize(), resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, limits[1]))
    try:
        with pytest.raises(ConfigError, match=r"takes 5\.37 GB\. Pass a smaller table_length"):
            RotaryEmbedding(128, 128, 10_485_760, 5e5)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_a_layer_built_on_meta_gets_its_table_on_a_real_device(device):
    with torch.device("meta"):
        layer = scaled()
    assert torch.equal(layer.to_empty(device=device).cos_sin_cache.cpu(), scaled().cos_sin_cache)


@pytest.mark.parametrize(("asked", "growth"), [(16, 1), (64, 1), (65, 3), (128, 3), (256, 7), (None, 1)])
def test_dynamic_ntk_raises_the_base_only_beyond_the_trained_length(asked, growth):
    keys = {"model_type": "llama", "head_dim": 64, "max_position_embeddings": 64}
    layer = RotaryEmbedding.from_config(keys | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, max_position=asked)
    torch.testing.assert_close(frequencies(layer), frequencies(scaled(base=10000 * growth ** (64 / 62))))
    assert len(layer.cos_sin_cache) == (asked or 64 if growth == 1 else max(asked, 128))


@pytest.mark.parametrize(
    "rule",
    [
        {"type": "dynamic"},
        {"type": "longrope", "short_factor": [1] * 32, "long_factor": [9] * 32, "original_max_position_embeddings": 64},
    ],
    ids=["dynamic", "longrope"],
)
def test_a_table_for_short_sequences_ends_where_the_model_changes_its_angles(rule):
    layer = scaled(factor=4, **rule)
    torch.testing.assert_close(frequencies(layer), frequencies(scaled()))
    assert len(layer.cos_sin_cache) == 64
    with pytest.raises(ConfigError, match="Pass the longest sequence as max_position"):
        scaled(factor=4, table_length=65, **rule)


def test_a_layer_built_among_fake_tensors_shares_nothing_with_real_ones():
    real = scaled(base=321)
    with FakeTensorMode():
        fakes = [scaled(base=321), scaled(base=123, type="yarn", factor=2)]
        assert fakes[0](torch.arange(3), torch.empty(3, 64), None)[0].shape == (3, 64)
    assert all(isinstance(layer.cos_sin_cache, FakeTensor) for layer in fakes)
    assert type(real.cos_sin_cache) is torch.Tensor
    assert scaled(base=123, type="yarn", factor=2).cos_sin_cache[0, 0].item() == pytest.approx(1 + 0.1 * math.log(2))


@pytest.mark.parametrize("trace", [lambda f: make_fx(f, tracing_mode="fake")(torch.ones(4)), torch.func.functionalize])
def test_a_layer_built_while_tracing_has_its_values(trace):
    row = trace(lambda x: x * RotaryEmbedding(4, 4, 3, 10000).cos_sin_cache[2])(torch.ones(4))
    assert row.tolist() == pytest.approx([math.cos(2), math.cos(0.02), math.sin(2), math.sin(0.02)], abs=1e-6)


def reloaded(layer, **options):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


@pytest.mark.parametrize("wrap", [torch.clone, nn.Buffer, lambda table: nn.Parameter(table, requires_grad=False)])
def test_an_assigned_table_is_used_moved_and_saved(wrap, device):
    layer, query = scaled(), torch.randn(3, 64, device=device)
    layer.cos_sin_cache = wrap(torch.cat([torch.full((64, 32), 2.0), torch.zeros(64, 32)], dim=1))
    layer.to(device)
    for each in (layer, copy.deepcopy(layer), reloaded(layer)):
        assert torch.equal(each(torch.arange(3, device=device), query, None)[0], 2 * query)


def test_a_table_registered_as_a_buffer_is_in_the_state_dict_and_keeps_its_dtype():
    layer = scaled()
    layer.register_buffer("cos_sin_cache", layer.cos_sin_cache.clone())
    assert torch.equal(layer.bfloat16().state_dict()["cos_sin_cache"], scaled().cos_sin_cache)


def test_a_pickle_and_a_copy_leave_out_the_table(device):
    layer = scaled(4096).to(device)
    assert len(pickle.dumps(layer)) < 4096
    assert torch.equal(reloaded(layer).cos_sin_cache, layer.cos_sin_cache)
    assert len(pickle.dumps(layer)) < 4096  # also once it has been handed out
    copy.deepcopy(layer, memo := {})
    assert id(layer.cos_sin_cache) not in memo


def test_map_location_moves_a_table_that_was_left_out(device):
    layer = RotaryEmbedding(8, 8, 5, 100, dtype=torch.float16, table_length=9)
    assert reloaded(layer, map_location="meta").cos_sin_cache.is_meta
    table = reloaded(layer, map_location=device).cos_sin_cache
    assert table.device.type == device.type
    assert torch.equal(table.cpu(), layer.cos_sin_cache)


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
