"""The `decode` kernel on batches whose keys are split between blocks, emulated and on a GPU."""

import shutil

import pytest
import torch

from backends.cuda import emulated
from backends.cuda.test_schedules import Kernel
from opreg import Inputs, ParityError, registry
from opreg.ops.attention.cases import paged
from opreg.runtime.dispatch.state import state
from opreg_cuda import nvcc
from opreg_cuda.variants import decode


def error(device, *lengths, **options):
    arguments = paged.call(Inputs(device, torch.bfloat16), *lengths, **options)
    if device.type == "cpu":
        return emulated.check("paged_attention", state.catalog.spec("paged_attention").bind(**arguments), "decode")
    return registry.get("paged_attention", backend="cuda", variant="decode").check(**arguments)


@pytest.mark.parametrize("lengths", [[600], [3, 900, 0, 200], [1500] + [5] * 32], ids=["one", "few", "over a warp"])
def test_a_sequences_splits_are_combined_across_blocks(lengths, device):
    assert error(device, lengths, heads=(7, 1), return_lse=True) < 0.02


@pytest.mark.sweep
@pytest.mark.parametrize("sequences", [1, 3, 8, 16, 28, 31, 32, 40, 191, 192, 400])
def test_it_is_right_whether_or_not_each_sequence_has_splits_of_its_own(sequences, device):
    lengths = torch.randint(2500 if device.type == "cuda" else 250, (sequences,)).tolist()
    assert error(device, lengths, heads=(32, 8), return_lse=True) < 0.02


@pytest.mark.parametrize("place", [5, 170, 299])
def test_one_bad_bound_among_many_sequences_spoils_all_rows(place, device):
    arguments = paged.call(Inputs(device, torch.bfloat16), [150] + [3] * 299, [1] * 300, heads=(7, 1), hints=True)
    arguments["batch"].cu_seqlens_q[place] = -1
    assert Kernel("decode", device.type).run(arguments).isnan().all()


@pytest.mark.sweep
@pytest.mark.parametrize("block_size", [1, 16])
@pytest.mark.parametrize("lengths", [[600], [7000], [40000], [3, 30000, 0, 9000], [20000] + [50] * 40])
def test_on_one_kv_head_it_combines_its_many_splits_in_groups(lengths, block_size, device):
    assert error(device, lengths, heads=(7, 1), block_size=block_size, return_lse=True) < 0.02


@pytest.mark.sweep
@pytest.mark.parametrize(("heads", "q_lens"), [((16, 1), None), ((24, 2), None), ((8, 2), [4, 0, 3])])
def test_it_has_tiles_of_16_rows_for_the_gpus_besides_hopper(heads, q_lens, device, scratch_registry, monkeypatch):
    monkeypatch.setattr(decode, "_is_hopper", lambda call: False)
    assert error(device, [20000, 5, 700], q_lens, heads, hints=True) < 0.02


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("int left = senders;", "int left = senders - 1;", ParityError),
        ("sent.await();", "", "no block waited"),
        ("sent.lower();", "", "stays raised"),
        ("if (thread == 0 && !is_whole && !combines) results_of(worker).sent.raise();", "", "wait for each other"),
    ],
    ids=["a split is dropped", "no wait", "no reset", "no signal"],
)
def test_the_emulator_finds_a_fault_in_the_combine(right, wrong, complaint, tmp_path, monkeypatch):
    monkeypatch.setattr(nvcc, "SOURCES", shutil.copytree(nvcc.SOURCES, tmp_path / "csrc"))
    combiner = nvcc.SOURCES / "attention/decode/combiner.cuh"
    assert right in combiner.read_text()
    combiner.write_text(combiner.read_text().replace(right, wrong))
    with pytest.raises(ParityError) if complaint is ParityError else pytest.raises(RuntimeError, match=complaint):
        error(torch.device("cpu"), [600], heads=(7, 1))


@pytest.mark.sweep
@pytest.mark.parametrize("kv_format", ["int8", "k8v4", "int4"])
@pytest.mark.parametrize(("q_lens", "heads"), [(None, (7, 1)), ([2, 4, 1, 3], (8, 2))], ids=["8 rows", "16 rows"])
def test_a_packed_caches_splits_are_combined_with_large_scores_too(kv_format, q_lens, heads, device):
    options = {"kv_format": kv_format, "scale": 1.0, "window": 700, "sinks": True, "hints": True}
    assert error(device, [3, 900, 1, 200], q_lens, heads, **options) < 0.05
