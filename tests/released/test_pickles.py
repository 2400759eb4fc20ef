"""What a release stored opens whole. `pin.py` wrote the files in `tests/data/release-*`, and they never change."""

import tomllib
from functools import cache

import pytest
import torch

from opreg import MRotaryEmbedding, PagedBatch, RotaryEmbedding, registry
from opreg.core import machine
from opreg.runtime.dispatch.state import state
from support import DATA

# How many layers and operators each release pickled.
COUNTS = {"0.1.0": (11, 21), "0.2.0": (24, 109)}
RELEASES = sorted(path.name.removeprefix("release-") for path in DATA.glob("release-*"))
each_release = pytest.mark.parametrize("release", RELEASES)


@cache
def saved(release):
    return torch.load(DATA / f"release-{release}" / "pickles.pt", weights_only=False)


@each_release
def test_a_layer_keeps_its_table_and_its_results(release):
    assert len(saved(release)["layers"]) == COUNTS[release][0]
    actual, expected = {}, {}  # by name, which a failure then shows
    for name, (layer, description, table, arguments, results) in saved(release)["layers"].items():
        assert isinstance(layer, RotaryEmbedding), name
        assert isinstance(layer, MRotaryEmbedding) == ("sections=" in description), name
        assert repr(layer) == description, name
        with torch.no_grad(), registry.use(prefer=["torch"]):
            actual[name], expected[name] = (layer.cos_sin_cache, layer(*arguments)), (table, results)
    torch.testing.assert_close(actual, expected)
    for name, multiplier in saved(release).get("softmax_multipliers", {}).items():
        assert saved(release)["layers"][name][0].softmax_multiplier == multiplier, name


@each_release
def test_operators_are_the_registrys_own(release):
    assert len(saved(release)["operators"]) == COUNTS[release][1]
    for key, operator in saved(release)["operators"].items():
        assert operator is registry.get(**dict(zip(("op", "backend", "variant"), key, strict=False)))


@pytest.mark.parametrize(
    ("release", "name", "hints"),
    [("0.1.0", "batch", (1, 7)), ("0.2.0", "batch", (1, 7)), ("0.2.0", "batch of prompts", (3, 7))],
)
def test_a_batch_that_was_used_serves_again(release, name, hints):
    batch, query, cache, result = saved(release)[name]
    assert type(batch) is PagedBatch
    assert (batch.max_q_len, batch.max_kv_len) == hints
    torch.testing.assert_close(registry.get("paged_attention", backend="torch")(query, cache, cache, batch), result)


@pytest.mark.parametrize("path", sorted(DATA.glob("release-*/transformers-*.pt")), ids=lambda path: path.parent.name)
def test_a_model_of_transformers_still_runs_on_opreg_with_eagers_results(path, scratch_registry):
    if path.stem != f"transformers-{pytest.importorskip('transformers').__version__}":
        pytest.skip(f"needs {path.stem}, since transformers' own pickles hold only within a version")
    for model, inputs, logits in torch.load(path, weights_only=False).values():
        is_token = inputs["attention_mask"].bool()
        with torch.no_grad(), registry.use(prefer=["torch"]):
            torch.testing.assert_close(model(**inputs).logits[is_token], logits[is_token], rtol=1e-4, atol=1e-4)
    assert {each.op for each in registry.report()} == {"attention", "rms_norm", "act_and_mul"}


@pytest.mark.parametrize("path", sorted(DATA.glob("*/profile.toml")), ids=lambda path: path.parent.name)
def test_each_rule_of_a_tuned_profile_applies(path, scratch_registry, monkeypatch):
    profile, cpu = tomllib.loads(path.read_text()), torch.device("cpu")
    monkeypatch.setattr(machine, "hardware", lambda device: profile["made_on"]["hardware"])
    assert profile["rules"]
    with registry.use(profile=path):
        for rule in profile["rules"]:
            call = rule["op"], cpu, getattr(torch, rule["dtype"]), rule.get("min_tokens", 1)
            assert list(state.policy().on(cpu).preferred(*call)) == rule["prefer"]
