"""Absorbed MLA has no default scale, and ordinary heads with narrower values keep theirs."""

import pytest
import torch

import opreg
from opreg import InvalidInputError, PagedBatch, registry

BATCH = PagedBatch.from_lists([[0]], [9])
COMPLAINT = r"scale is None.*absorbed MLA.*qk_nope_head_dim \+ qk_rope_head_dim"


def view(size, latent, heads=1):
    cache = torch.randn(2, 16, heads, size)
    return cache, cache[..., :latent]


def apart(size, value_size, heads=1):
    return torch.randn(2, 16, heads, size), torch.randn(2, 16, heads, value_size)


ABSORBED = {
    "DeepSeek": lambda: view(576, 512),
    "MiniCPM3": lambda: view(288, 256),
    "a small latent": lambda: view(48, 32),
    "a copy of the values": lambda: apart(320, 256),
    "two latent heads": lambda: view(320, 256, heads=2),
    "expanded to all heads": lambda: [x.expand(-1, -1, 4, -1) for x in view(48, 32)],
    "one layer of a pool": lambda: [x[::2] for x in view(48, 32)],
}
ORDINARY = {
    "narrower values": lambda: apart(192, 128, heads=2),
    "one KV head": lambda: apart(192, 128),
    "values beside the keys": lambda: torch.randn(2, 16, 1, 320).split([192, 128], dim=3),
    "values padded to the keys' size": lambda: (apart(192, 1, heads=2)[0], view(192, 128, heads=2)[1]),
    "the keys are the values": lambda: view(512, 512),
}
FORMS = {
    "paged": lambda query, key, value, **options: opreg.paged_attention(query[None], key, value, BATCH, **options)[0],
    "HND": lambda query, key, value, **options: opreg.paged_attention(
        query[None], key.transpose(1, 2), value.transpose(1, 2), BATCH, layout="HND", **options
    )[0],
    "dense": lambda query, key, value, **options: opreg.attention(query, key[0, :9], value[0, :9], **options),
}


@pytest.fixture(autouse=True)
def _without_builds():
    with registry.use(prefer=["torch"]):
        yield


def by_the_formula(query, key, value, scale):
    key, value = (x[0, :9].repeat_interleave(4 // x.shape[2], dim=1) for x in (key, value))
    return torch.einsum("hk,khd->hd", (torch.einsum("hd,khd->hk", query, key) * scale).softmax(dim=1), value)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ABSORBED)
def test_absorbed_attention_is_refused_without_a_scale_and_served_with_one(name, form):
    key, value = ABSORBED[name]()
    query = torch.randn(4, key.shape[-1])
    torch.testing.assert_close(FORMS[form](query, key, value, scale=0.07), by_the_formula(query, key, value, 0.07))
    with pytest.raises(InvalidInputError, match=COMPLAINT):
        FORMS[form](query, key, value)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_heads_keep_the_default(name, form):
    key, value = ORDINARY[name]()
    query = torch.randn(4, key.shape[-1])
    torch.testing.assert_close(FORMS[form](query, key, value), by_the_formula(query, key, value, key.shape[-1] ** -0.5))


def test_an_ordinary_call_of_the_same_shapes_does_not_let_an_absorbed_one_pass():
    query = torch.randn(4, 48)
    FORMS["paged"](query, *apart(48, 32))
    with pytest.raises(InvalidInputError, match=COMPLAINT):
        FORMS["paged"](query, *view(48, 32))


def test_a_float8_latent_cache_is_refused_too():
    cache = torch.randn(2, 16, 1, 576).to(torch.float8_e4m3fn)
    with pytest.raises(InvalidInputError, match=COMPLAINT):
        FORMS["paged"](torch.randn(4, 576), cache, cache[..., :512], k_scale=0.5, v_scale=0.5)


@pytest.mark.parametrize("form", ["paged", "dense"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_is_refused_too(form, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda query, cache: FORMS[form](query, cache, cache[..., :32]),
        fullgraph=True,
        dynamic=dynamic,
        backend="aot_eager",
    )
    with pytest.raises(InvalidInputError, match=COMPLAINT):
        compiled(torch.randn(4, 48), torch.randn(2, 16, 1, 48))
