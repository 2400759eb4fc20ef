"""What the recurrent operators promise beyond their parity cases."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

import opreg
import opreg_reference as reference
from opreg import Inputs, InvalidInputError, StateBatch, registry
from opreg.ops.recurrent.cases import conv, delta_rule
from opreg.ops.recurrent.cases.batches import Step
from support import only, targets

MAKERS = {"causal_conv1d": conv.call, "gated_delta_rule": delta_rule.call}
ROWS = ("x", "query", "key", "value", "log_decay", "beta")
EVERY = [
    pytest.param(op, *each.values, marks=each.marks, id=f"{op}-{each.id}") for op in MAKERS for each in targets(op)
]
BY_CHANNEL = pytest.mark.parametrize("gates_channels", [False, True], ids=["by head", "by channel"])


def between(arguments, begin, end):
    """The call on some tokens of its one sequence."""
    batch = arguments["batch"]
    rows = {name: arguments[name][begin:end] for name in ROWS if name in arguments}
    bounds = None if end - begin == 1 else batch.slots.new_tensor([0, end - begin])
    return arguments | rows | {"batch": replace(batch, cu_seqlens_q=bounds)}


def error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def test_the_references_agree_with_transformers_functions():
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    kimi = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
    inputs, step = Inputs("cpu", torch.float32), Step([70], slots=[0], spare_slots=0)
    for theirs, by_channel in ((qwen.torch_chunk_gated_delta_rule, False), (kimi.chunk_kimi_delta_attention, True)):
        given = delta_rule.call(inputs, step, (2, 2), gates_channels=by_channel)
        options = {"initial_state": given["state"].mT.clone(), "output_final_state": True}
        out, state = theirs(*(given[name][None] for name in ROWS[1:]), **options, use_qk_l2norm_in_kernel=True)
        assert_close((reference.gated_delta_rule(**given), given["state"]), (out[0], state.mT))
    given = conv.call(inputs, step, has_bias=True)
    state = given["state"].clone()
    out = qwen.causal_conv1d_update(given["x"].T[None], state, given["weight"], given["bias"], "silu")
    assert_close((reference.causal_conv1d(**given), given["state"]), (out[0].T, state))


@pytest.mark.parametrize(("op", "backend", "device"), EVERY)
def test_a_prompt_in_pieces_gives_what_it_gives_whole(op, backend, device):
    arguments = MAKERS[op](Inputs(device, torch.bfloat16), Step([300]))
    pieces = arguments | {"state": arguments["state"].clone()}
    with only(backend):
        whole = registry.get(op)(**arguments)
        parts = [registry.get(op)(**between(pieces, *ends)) for ends in pairwise([0, 1, 3, 70, 71, 199, 204, 300])]
    bound = torch.finfo(torch.bfloat16).eps * (op == "gated_delta_rule")
    assert error(torch.cat(parts), whole) <= bound
    assert error(pieces["state"], arguments["state"]) <= bound


@BY_CHANNEL
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("backend", "device"), targets("gated_delta_rule"))
def test_100_000_tokens_do_not_drift_from_the_loop_in_float64(backend, device, dtype, gates_channels):
    """One head forgets nothing but what its keys overwrite, and does that slowly."""
    count = 100_000
    given = delta_rule.call(Inputs("cpu", dtype), Step([count], slots=[0]), gates_channels=gates_channels)
    given["log_decay"][:, 0] = 0
    given["beta"][:, 0] *= 0.01
    on_device = {name: each.to(device, copy=True) for name, each in given.items() if name != "batch"}
    with only(backend):
        out = opreg.gated_delta_rule(
            **on_device, batch=StateBatch(*torch.tensor([0, 0, count]).to(device).split([1, 2]))
        )
    expected = reference.gated_delta_rule(**given)
    for head in range(2):
        assert error(out[-1000:, head].cpu(), expected[-1000:, head]) < torch.finfo(dtype).eps
        assert error(on_device["state"][0, head].cpu(), given["state"][0, head]) < torch.finfo(dtype).eps


@pytest.mark.parametrize("op", MAKERS)
@pytest.mark.parametrize("accepted", [0, 1, 3])
def test_rejected_drafts_leave_no_trace(op, accepted, device):
    call = registry.get(op)
    given = MAKERS[op](
        Inputs(device, torch.float32), Step([4], slots=[0], saves={0: 0, 1: 1, 2: 2, 3: 3}, spare_slots=3)
    )
    plain = given | {"state": given["state"].clone(), "batch": replace(given["batch"], save_slots=None)}
    call(**given)
    call(**between(plain, 0, 1 + accepted))
    assert_close(given["state"][accepted], plain["state"][0])


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (Step((1, 1), slots=(0, 4)), r"batch\.slots.* 4 slots"),
        (Step((2, 1), saves={0: 4}), r"batch\.save_slots.* 4 slots"),
        (Step((1, 1), slots=(1, 1)), r"batch\.slots holds 1 twice"),
        (Step((2, 1), saves={0: 0, 1: 0}), r"batch\.save_slots holds 0 twice"),
        (Step((1, 1), slots=(0, 1), saves={0: 1}), "sequence 1 starts from slot 1, to which sequence 0 saves"),
    ],
)
@pytest.mark.parametrize("op", MAKERS)
def test_slots_that_would_lose_a_state_are_refused_before_anything_is_written(op, step, words):
    arguments = MAKERS[op](Inputs("cpu", torch.float32), step)
    before = arguments["state"].clone()
    with pytest.raises(InvalidInputError, match=words):
        registry.get(op)(**arguments)
    assert torch.equal(arguments["state"], before)


@pytest.mark.parametrize("op", MAKERS)
def test_a_gradient_is_refused(op):
    arguments = MAKERS[op](Inputs("cpu", torch.float32))
    arguments["weight" if "conv" in op else "beta"].requires_grad_()
    with pytest.raises(InvalidInputError, match="gradient"):
        registry.get(op)(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("op", MAKERS)
@pytest.mark.parametrize("has_saves", [False, True])
def test_one_graph_serves_any_lengths_and_slots(op, has_saves):
    def drawn(seed):
        dice = random.Random(seed)
        lengths = [dice.choice([0, 1, 1, 5, 9, 64, 130]) for _ in range(6)]
        slots = [slot if dice.random() < 0.8 else -1 for slot in dice.sample(range(6), 6)]
        saves = dict(zip(dice.sample(range(800), 40), range(6, 46), strict=True)) if has_saves else None
        step = Step(lengths, slots, saves=saves, padding=800 - sum(lengths), spare_slots=40)
        return MAKERS[op](Inputs("cuda", torch.bfloat16), step)

    def tensors(arguments):
        batch = arguments["batch"]
        return [each for each in (*arguments.values(), *vars(batch).values()) if isinstance(each, torch.Tensor)]

    fixed, graph = drawn(0), torch.cuda.CUDAGraph()
    registry.get(op)(**fixed)
    with torch.cuda.graph(graph):
        out = registry.get(op)(**fixed)
    for seed in range(1, 9):
        given = drawn(seed)
        torch._foreach_copy_(tensors(fixed), tensors(given))
        graph.replay()
        assert error(out, getattr(reference, op)(**given)) < torch.finfo(torch.bfloat16).eps
        assert error(fixed["state"], given["state"]) < torch.finfo(torch.bfloat16).eps
