"""The GPU benchmarks' rows are valid calls, and their check tells right from wrong. They run here in miniature."""

import json
import shutil
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import (
    attention,
    attention_peers,
    backward,
    decoder,
    drawn,
    measure,
    publish,
    quality,
    report,
    rows,
    sample,
    steps,
)
from benchmarks.record import Record
from benchmarks.steps import Dense, Lengths, Step
from checkpoints import random_model
from examples.engine import model_of
from opreg import ParityError, registry
from opreg.core.call import map_tensors
from opreg.runtime.dispatch.state import state

SUITES = command.all_suites(seed=0)
ATTENTION = [row for suite in SUITES.values() for row in suite if isinstance(row.make, (Step, Dense))]
PLAIN = Step(rows.Model(2, 1, 16), (Lengths(1, 40), Lengths(90, 100), Lengths(3, 9))).row("plain", peers={})


def miniature(row):
    """The same options on few heads and short sequences, which still pass the window of 128 and a sample's run."""
    call = row.make
    model = replace(call.model, query_heads=2, kv_heads=1)
    if isinstance(call, Dense):
        return replace(row, make=replace(call, model=model, sequences=min(call.sequences, 2), tokens=70))
    lengths = tuple(Lengths(min(queries, 70), min(keys, 150)) for queries, keys in call.lengths[:3])
    return replace(row, make=replace(call, model=model, lengths=lengths))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Takes the place of the timing. Its n-th reading is n, and the list holds the calls that it has timed."""
    timed = []

    def read(row, calls):
        timed.append(calls[0])
        return float(len(timed))

    monkeypatch.setattr(measure, "_time", read)
    monkeypatch.setattr(measure, "REST", 0)
    monkeypatch.setattr(measure, "sets_needed", lambda moved_bytes: 1)
    return timed


@pytest.mark.parametrize("suite", ["mla", "masks", "drawn", *attention.WIDE_SUITES, *attention.COMMON_SUITES])
def test_a_suites_rows_are_valid_at_full_size(suite, monkeypatch):
    monkeypatch.setattr(
        rows.Model, "normal", lambda model, *shape: torch.empty(shape, dtype=model.dtype, device="meta")
    )
    for row in SUITES[suite]:
        spec = state.catalog.spec(row.op)
        arguments = spec.bind(**row.make())
        for changes in ({}, row.baseline(SimpleNamespace(**arguments)) if row.baseline else {}):
            on_meta = map_tensors(lambda x: x.to("meta"), arguments | changes)
            assert spec.describe(on_meta).dtype.is_floating_point, row.name


def test_the_quality_of_a_cache_falls_with_its_bits():
    with registry.use(prefer=["torch"]):
        found = quality.losses(model_of(random_model("qwen3")), torch.randint(5, 100, (2, 40)))
    assert 0 < found["int8"][0] < found["k8v4"][0] < found["int4"][0]


def test_rows_of_a_suite_have_different_names():
    assert all(len({row.name for row in suite}) == len(suite) for suite in SUITES.values())


@pytest.mark.parametrize("row", ATTENTION, ids=lambda row: row.name)
def test_a_right_result_passes_a_rows_check(row):
    result = measure.measure(replace(miniature(row), peers={}), ["torch"], {})
    assert not result["faults"]
    assert list(result["times"]) == ["torch", *["torch baseline"] * bool(row.baseline)]


@pytest.mark.parametrize(
    "name",
    ["merge T=64", "k8v4 rope_kv_write T=64", "mla_cache_write T=1", "float32 residual T=1", "single H=32 D=128 1x729"],
)
def test_a_right_result_passes_the_check_of_the_other_operators(name):
    row = next(row for suite in SUITES.values() for row in suite if row.name.endswith(name))
    result = measure.measure(replace(row, peers={}), ["torch"], {})
    assert "torch" in result["times"] and not result["faults"]


def altered(**changes):
    return lambda op, a: partial(registry.get(op, backend="torch"), **vars(a) | changes)


def with_a_hole(op, a):
    unsampled = set(range(len(a.query))).difference(*(range(len(a.query))[run.rows] for run in sample.runs(a)))
    return lambda: altered()(op, a)().index_fill(0, torch.tensor(min(unsampled), device=a.query.device), torch.nan)


@pytest.mark.parametrize("peer", [altered(causal=False), altered(window=30), altered(scale=0.3), with_a_hole])
def test_a_wrong_peer_gets_no_time(peer):
    row = Step(PLAIN.make.model, steps.prompts(1, 400)).row("long", peers={"wrong": [peer], "right": [altered()]})
    result = measure.measure(row, [], {})
    assert list(result["times"]) == ["right"]
    assert result["faults"]["wrong"].startswith("ParityError")


@pytest.mark.parametrize(("culprit", "fails"), [("cuDNN", False), ("opreg", True)])
def test_a_wrong_gradient_is_shown_in_its_row_and_fails_the_run_only_if_it_is_ours(culprit, fails, monkeypatch):
    def wrong(row, device):
        return lambda *inputs: [gradient + 1 for gradient in backward.ours(row, device)(*inputs)]

    monkeypatch.setattr(backward, "sets_needed", lambda moved_bytes: 1)
    monkeypatch.setattr(backward, "device_time", lambda *_, **__: SimpleNamespace(median=1.0))
    row, entrants = backward.Row("tiny", rows.Model(2, 1, 16), 1, 8), dict.fromkeys(["opreg", "cuDNN"], backward.ours)
    with registry.use(prefer=["torch"]):
        results = [backward.measure(row, entrants | {culprit: wrong}, torch.device("cpu"))]
    assert report.has_own_fault(results) == fails
    assert culprit not in results[0]["times"]
    assert f"{culprit}: ParityError" in report.table(results).splitlines()[2]


def test_a_peer_that_goes_wrong_while_it_is_timed_gets_no_time(clock):
    def stale(op, a):
        return lambda: altered()(op, a)() + len(clock)

    result = measure.measure(replace(PLAIN, peers={"stale": [stale]}), [], {})
    assert not result["times"] and "stale" in result["faults"]


def test_a_row_is_timed_in_alternating_orders_and_a_peer_counts_with_its_fastest_kernel():
    row = replace(PLAIN, peers={"peer": [altered(), altered()]})  # read at 1, 2, 3, then 6, 5, 4, then 7, 8, 9
    assert measure.measure(row, ["torch"], {})["times"] == {"torch": 6, "peer": 4}


def test_a_missing_peer_is_reported_and_is_no_fault(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    missing = {}
    result = measure.measure(miniature(SUITES["mla"][0]), ["torch"], missing)
    assert set(missing) == {"FA3", "FlashMLA"} and not result["faults"]


def test_fa3_gets_a_float8_query_of_the_same_values_and_its_plan(monkeypatch):
    def forward(q, scheduler_metadata, *others):
        return [(q, scheduler_metadata)]

    names = "q", "scheduler_metadata", "cu_seqlens_k"
    forward._schema = SimpleNamespace(arguments=[SimpleNamespace(name=name) for name in names])
    library = SimpleNamespace(fwd=SimpleNamespace(default=forward), get_scheduler_metadata=lambda *sizes: sizes[:8])
    monkeypatch.setattr(attention_peers, "_library", lambda *names: library)
    (a,) = measure.Problem.of(replace(PLAIN.make, float8=True).row("float8"), 1).sets
    (query, no_plan), (_, plan) = (kernel("paged_attention", a)() for kernel in attention_peers.FA3["FA3"])
    assert query.dtype == torch.float8_e4m3fn and torch.equal(query.float(), a.query.float())
    assert no_plan is None and plan == (3, 90, 100, 2, 1, 16, 16, torch.float8_e4m3fn)


def test_key_ranges_say_the_same_mask_as_their_baseline():
    for row in (row for row in SUITES["masks"] if row.kind == "key_range"):
        problem = measure.Problem.of(miniature(row), 1)
        assert torch.equal(problem.expected[0], problem.baseline().expected[0]), row.name


def test_the_seed_alone_chooses_the_drawn_rows():
    assert len(drawn.steps(1)) == 60
    assert drawn.steps(1) == drawn.steps(1) != drawn.steps(2)


def test_the_command_prints_a_suites_ratios_and_stores_its_results(monkeypatch, tmp_path, capsys):
    row = replace(PLAIN, peers={"peer": [altered()], "unwanted": [with_a_hole]})
    monkeypatch.setattr(command, "all_suites", lambda seed: {"tiny": [row]})
    gpu = SimpleNamespace(is_available=lambda: True)
    monkeypatch.setattr(command, "torch", SimpleNamespace(cuda=gpu))
    with pytest.raises(SystemExit) as end:
        command.main(["tiny"], backend=["torch"], without=["unwanted"], output=tmp_path)
    assert not end.value.code
    assert "| 4.00 | 3.00 | 1.33 |" in capsys.readouterr().out  # medians of 1, 4, 5 and 2, 3, 6
    assert json.loads((tmp_path / "tiny-torch.json").read_text())["results"][0]["times"] == {"torch": 4, "peer": 3}


def test_building_runs_each_backend_once_and_no_peer(monkeypatch):
    called = []
    monkeypatch.setattr(measure, "ours", lambda backend, op, a: partial(called.append, backend))
    measure.build(replace(PLAIN, peers={"peer": [lambda op, a: called.append("peer")]}), ["torch", "cpp"])
    assert called == ["torch", "cpp"]


def test_a_row_that_no_seed_changes_is_timed_once():
    assert Counter(seed for seed, _ in command.rows_of("mla", [3, 5])) == {None: 19, 3: 4, 5: 4}


def test_each_seed_has_its_geometric_mean_and_its_worst_ratio():
    results = [
        {"row": "fixed", "peers": ["x", "y"], "times": {"opreg": 1.0, "x": 8.0, "y": 9.0}},
        {"row": "a", "seed": 1, "peers": [], "times": {"opreg": 4.0, "opreg baseline": 2.0}},
        {"row": "b", "seed": 2, "peers": ["x"], "times": {"opreg": 8.0, "x": 1.0}},
        {"row": "no ratio", "seed": 2, "peers": ["x"], "times": {"opreg": 4.0}},
    ]
    assert report.summaries({"results": results}) == {1: pytest.approx((2, 0.5, 2)), 2: pytest.approx((2, 1, 8))}


def test_the_manuals_table_is_what_the_committed_results_give():
    """If a change is meant, run `python -m benchmarks.publish`."""
    assert publish.TABLE.findall(publish.PERFORMANCE.read_text(encoding="utf-8")) == [publish.ratio_table()]


def test_the_results_readme_describes_each_file_once():
    linked = publish.FILE_LINK.findall((publish.RESULTS / "README.md").read_text(encoding="utf-8"))
    assert sorted(suite for _, suite in linked) == sorted(file.stem for file in publish.RESULTS.glob("*.json"))


def test_a_published_run_gives_the_manual_its_range_over_the_seeds(monkeypatch, tmp_path):
    monkeypatch.setattr(publish, "RESULTS", shutil.copytree(publish.RESULTS, tmp_path / "results"))
    monkeypatch.setattr(publish, "PERFORMANCE", shutil.copyfile(publish.PERFORMANCE, tmp_path / "page.md"))
    run = Record("drawn", "cpu", folder=tmp_path)
    for seed, taken in ((4, 1.0), (4, 4.0), (7, 8.0)):
        run.add("a row", {"opreg": taken, "FA3": 4.0}, ["FA3"], seed=seed)
    publish.main([run.path])
    assert "(seeds 4, 7) | FA3 | 0.50 to 2.00 | 2.00 |" in publish.PERFORMANCE.read_text(encoding="utf-8")


def test_a_decoder_layer_is_checked_and_then_timed_less_its_products(monkeypatch):
    readings = iter([7, 5] * decoder.ROUNDS)
    monkeypatch.setattr(decoder, "device_time", lambda calls, device: SimpleNamespace(median=next(readings)))
    layer = decoder.Layer(3, 40, rows.Model(4, 2, 32, max_position=64), hidden=64, wide=96)
    assert decoder.times(layer, {"opreg": decoder.OURS}) == {"opreg": 2, "the matmuls": 5}
    without_rope = decoder.OURS | {"rope_kv_write": lambda op, a: lambda: None}
    with pytest.raises(ParityError):
        decoder.times(layer, {"wrong": without_rope})
