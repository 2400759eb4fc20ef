"""Single layers of vLLM's on the plug-in, against formulas or vLLM's own plain torch code."""

import inspect
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

HEADS, SIZE, BLOCK = 4, 64, 16
LENGTHS = 12, 7
TOKENS = sum(LENGTHS)
FLOAT8 = torch.float8_e4m3fn


def attend(config, layer, q, k, v, causal=True, **options):
    """One step in which the sequences of LENGTHS begin, each in a block of its own."""
    from vllm.forward_context import set_forward_context
    from vllm.v1.attention.backend import CommonAttentionMetadata

    assert layer.attn_backend.get_name() == "OPREG"
    starts, table = torch.tensor([0, *accumulate(LENGTHS)]).int(), torch.tensor([[2], [0]]).int()
    slots = torch.cat([2 * BLOCK + torch.arange(LENGTHS[0]), torch.arange(LENGTHS[1])])
    step = CommonAttentionMetadata(starts, starts, starts.diff(), 2, TOKENS, 12, 12, table, slots, causal)
    step.seq_lens_cpu_upper_bound = step.seq_lens
    dtype = torch.uint8 if layer.kv_cache_dtype == "fp8" else k.dtype
    layer.kv_cache = torch.zeros(3, layer.num_kv_heads, BLOCK, 2 * SIZE, dtype=dtype)
    builder = layer.attn_backend.get_builder_cls()(SimpleNamespace(block_size=BLOCK), [""], config, "cpu")
    with set_forward_context({"": builder.build(0, step)}, config, slot_mapping={"": slots}):
        return layer(q, k, v, **options).float()


def formula(q, k, v, reaches, sinks=None):
    """A query of sequence `i` sees `reaches[i]`: so many keys before its own, and so many after it."""
    results = []
    for *rows, (before, after) in zip(*(x.float().split(LENGTHS) for x in (q, k, v)), reaches, strict=True):
        q, k, v = (x.unflatten(1, (-1, SIZE)).repeat_interleave(HEADS * SIZE // x.shape[1], 1) for x in rows)
        ahead = torch.arange(len(q)) - torch.arange(len(q))[:, None]
        weights = (torch.einsum("qhd,khd->hqk", q, k) / 8).exp() * ((-before <= ahead) & (ahead <= after))
        total = weights.sum(dim=-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        results.append(torch.einsum("hqk,khd->qhd", weights / total, v).flatten(1))
    return torch.cat(results)


@pytest.mark.parametrize(
    ("kind", "options", "causal", "reaches"),
    [
        ("Attention", {}, True, [(99, 0)] * 2),
        ("Attention", {"per_layer_sliding_window": 3}, True, [(2, 0)] * 2),
        ("Attention", {"per_layer_sliding_window": 0, "logits_soft_cap": -1.0}, True, [(99, 0)] * 2),
        ("Attention", {"per_layer_sliding_window": 3}, False, [(2, 2)] * 2),
        ("Attention", {}, torch.tensor([1, 0]).int(), [(99, 0), (99, 99)]),
        ("Attention", {"per_layer_sliding_window": 3}, torch.tensor([0, 1]).int(), [(2, 2), (2, 0)]),
        ("Attention", {"attn_type": "encoder"}, True, [(99, 99)] * 2),
        ("Attention", {"attn_type": "encoder_only"}, True, [(99, 99)] * 2),
        ("Attention", {"attn_type": "encoder_only"}, torch.tensor([1, 0]).int(), [(99, 99)] * 2),
        ("Attention", {"attn_type": "encoder_only", "per_layer_sliding_window": 3}, True, [(2, 2)] * 2),
        ("EncoderOnlyAttention", {"sinks": torch.arange(4.0)}, True, [(99, 99)] * 2),
        ("PrefillPrefixLMAttention", {}, True, [(99, 99)] * 2),
        ("ChunkedLocalAttention", {"attention_chunk_size": BLOCK}, True, [(99, 0)] * 2),
    ],
)
def test_a_query_sees_the_keys_that_it_sees_in_flash_attention(engine, kind, options, causal, reaches):
    from vllm.model_executor.layers import attention

    q, k, v = torch.randn(3, TOKENS, HEADS * SIZE)
    with engine(torch.float32) as config:
        out = attend(config, getattr(attention, kind)(HEADS, SIZE, 1 / 8, **options), q, k, v, causal)
    assert_close(out, formula(q, k, v, reaches, options.get("sinks")), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scales", [torch.tensor(0.125), torch.tensor([0.125, 2.0])], ids=["one", "for each head"])
@pytest.mark.parametrize("is_quantised", [False, True])
def test_the_querys_scale_counts_only_if_the_model_has_quantised_it(engine, is_quantised, scales):
    from vllm.config import CacheConfig
    from vllm.model_executor.layers.attention import Attention

    q, k, v = (torch.randn(TOKENS, heads * SIZE).to(FLOAT8).bfloat16() for heads in (HEADS, 2, 2))
    stored = (q.view(TOKENS, 2, -1) / scales.view(-1, 1)).view_as(q).to(FLOAT8)
    with engine() as config:
        layer = Attention(HEADS, SIZE, 1 / 8, 2, cache_config=CacheConfig(cache_dtype="fp8"), query_pre_quantized=True)
        layer._q_scale, layer._k_scale, layer._v_scale = scales, scales / 4, scales / 8
        out = attend(config, layer, stored if is_quantised else q, k, v, output_dtype=torch.bfloat16)
    assert_close(out, formula(q, k, v, [(99, 0)] * 2), atol=0.03, rtol=0)


def test_cross_attention_stores_the_encoders_keys_and_sees_all_of_them(engine):
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import CrossAttention
    from vllm.v1.attention.backend import CommonAttentionMetadata

    q, (k, v) = torch.randn(2, HEADS * SIZE), torch.randn(2, 20, HEADS * SIZE)
    starts, keys = torch.tensor([0, 2]), torch.tensor([20])
    step = CommonAttentionMetadata(starts, starts, starts[1:], 1, 2, 2, 2, torch.tensor([[1, 0]]), starts)
    step.encoder_seq_lens, step.encoder_seq_lens_cpu, step.seq_lens_cpu_upper_bound = keys, keys.numpy(), starts[1:]
    with engine(torch.float32) as config:
        layer = CrossAttention(HEADS, SIZE, 1 / 8)
        layer.kv_cache = torch.zeros(2, HEADS, BLOCK, 2 * SIZE)
        builder = layer.attn_backend.get_builder_cls()(SimpleNamespace(block_size=BLOCK), [""], config, "cpu")
        with set_forward_context({"": builder.build(0, step)}, config, slot_mapping={}):
            out = layer(q, k, v)
    heads = (x.view(-1, HEADS, SIZE).transpose(0, 1) for x in (q, k, v))
    assert layer.attn_backend.get_name() == "OPREG"
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1))


def test_a_draft_step_keeps_nothing_that_came_from_the_old_lengths(engine):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    from opreg.engines.vllm.attention import Builder

    starts, lengths = torch.tensor([0, 1]), torch.tensor([5])
    builder = Builder(None, [], None, "cpu")
    step = builder.build(0, CommonAttentionMetadata(starts, starts, lengths, 1, 1, 1, 5, starts[None], starts[:1]))
    step.batch.plans["a backend's",] = object()
    assert step.key_range(2, 1, True).tolist() == [[3, 6]]
    lengths += 1
    builder.update_draft_decode_metadata(step)
    assert step.key_range(2, 1, True).tolist() == [[4, 7]]
    assert not step.batch.plans


@pytest.mark.parametrize("rotary", [0, 64])
def test_a_latent_is_stored_with_or_without_rotary_channels(engine, rotary):
    from vllm.v1.attention.selector import get_attn_backend

    latent, key_pe, cache = torch.randn(3, 512), torch.randn(3, 1, rotary), torch.zeros(2, BLOCK, 512 + rotary)
    with engine():
        impl = get_attn_backend(512 + rotary, torch.bfloat16, "bfloat16", use_mla=True).get_impl_cls()
    impl.do_kv_cache_update(None, latent, key_pe, cache, torch.tensor([17, -1, 2]), "auto", torch.ones(()))
    expected = torch.zeros_like(cache)
    expected[[1, 0], [1, 2]] = torch.cat([latent, key_pe[:, 0]], dim=1)[[0, 2]]
    assert torch.equal(cache, expected)


def served(registry):
    return {each.op for each in registry.report()}


@pytest.mark.parametrize(
    ("sections", "interleaved", "operator"),
    [([24, 20, 20], False, "mrope"), ([24, 20, 20], True, "mrope"), ([16] * 4, False, None)],
)
def test_mrope_with_different_axes_equals_vllms(engine, sections, interleaved, operator, scratch_registry):
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    with engine(compilation={"custom_ops": ["none"]}):
        layer = MRotaryEmbedding(128, 128, 64, 1e4, True, torch.float32, sections, interleaved)
    arguments = torch.randint(64, (len(sections), 9)), torch.randn(9, 512), torch.randn(9, 128)
    assert_close(layer(*arguments), layer.forward_native(*arguments))
    assert served(scratch_registry) == {operator} - {None}


@pytest.mark.parametrize("longest", [64, 256])
def test_long_rope_takes_the_table_that_the_longest_sequence_needs(engine, longest, scratch_registry, monkeypatch):
    from vllm.model_executor.layers.rotary_embedding import phi3_long_rope_scaled_rope as module

    config = SimpleNamespace(model_config=SimpleNamespace(max_model_len=longest))
    monkeypatch.setattr(module, "get_current_vllm_config", lambda: config)
    layer = module.Phi3LongRoPEScaledRotaryEmbedding(2, 2, 256, 64, 1e4, True, torch.float32, [1.0], [4.0], 1.0, 1.0)
    query, _ = layer(torch.tensor([3]), torch.tensor([[1.0, 0.0]]), torch.zeros(1, 2))
    angle = torch.tensor(3 / (4 if longest > 64 else 1))
    assert_close(query[0], torch.stack([angle.cos(), angle.sin()]))
    assert served(scratch_registry) == {"rope"}


@pytest.mark.parametrize(("residual", "operators"), [(torch.bfloat16, {"add_rms_norm"}), (torch.float32, set())])
def test_gemmas_norm_equals_vllms_with_any_residual(engine, residual, operators, scratch_registry):
    from vllm import ir
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm

    x, residual = torch.randn(5, 64).bfloat16(), torch.randn(5, 64).to(residual)
    with engine():
        (layer := GemmaRMSNorm(64)).weight.normal_()
        actual = layer(x, residual)
    expected = ir.ops.fused_add_rms_norm.impls["native"].impl_fn(x, residual, layer.weight.float() + 1, 1e-6)
    assert_close(actual, expected)
    assert served(scratch_registry) == operators


def test_each_override_takes_the_arguments_that_vllm_declares(engine):
    from opreg.engines.vllm import attention, mla, platform

    classes = [each for module in (attention, mla, platform) for each in vars(module).values() if inspect.isclass(each)]
    ours = [each for each in classes if each.__module__.startswith("opreg.engines")]
    assert len(ours) >= 8
    for each in ours:
        assert inspect.isabstract(each) == (each is attention.Claims)
        for name in vars(each).keys() & set(dir(each.__base__)):
            if inspect.isroutine(method := getattr(each, name)) and not name.startswith("__"):
                declared = inspect.signature(getattr(each.__base__, name)).parameters
                inspect.signature(method).bind(*declared)


def test_the_switch_names_a_compiled_model(engine):
    from vllm import envs

    assert "VLLM_USE_OPREG" in envs.compile_factors()
