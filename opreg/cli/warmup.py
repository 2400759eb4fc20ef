"""`opreg warmup`: building all that a model's calls need, for this machine or for a GPU that is elsewhere."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Annotated

import torch
import typer

from opreg.cli import shared
from opreg.cli.calls import Model
from opreg.cli.model import model
from opreg.cli.steps import Tokens, as_if_on, steps_of, without_data
from opreg.core import machine
from opreg.core.errors import InvalidInputError, MissingTool, NoBackendError, unknown
from opreg.core.spec import INPLACE, Arguments, OpSpec
from opreg.ops.workload import Workload
from opreg.runtime.backends.selection import Explanation
from opreg.runtime.dispatch.state import state
from opreg.runtime.operators import registry
from opreg.tuning.measure import Step

WARMUP_TOKENS = "1,7,300,2048"
# Attention has builds for few and many rows, for shared prefixes, and for staging. The limits between them differ by
# GPU and by the heads, so steps of all these sizes are built for. None of them runs.
SEQUENCES, QUERIES, PROMPTS = (1, 3, 64), (1, 2, 4, 8, 16, 32, 64, 128), (300, 4096)
SHARED_CONTEXTS = (0, 2**15)  # keys
MASKS = ("key_range", "tree_mask", "batch_invariant")  # the options of attention that have builds of their own


@shared.taking(shared.setup)
@shared.taking(model, "model")
def warmup(
    model: Model,
    device: shared.Device = None,
    gpu: shared.Gpu = None,
    dtype: shared.Dtypes = None,
    op: shared.Ops = None,
    tokens: Tokens = WARMUP_TOKENS,
    also: Annotated[list[str] | None, typer.Option(help=f"For attention with {', '.join(MASKS)} too.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Build ahead of time, side by side, the kernels that a model will need."""
    masks = [name.replace("-", "_") for name in shared.lowered(also)]
    if odd := [name for name in masks if name not in MASKS]:
        raise InvalidInputError(unknown("option of attention", odd[0], MASKS))
    with shared.device_or_gpu(device, gpu) as place:
        model = model.with_both_values()
        steps = [step for step in steps_of(model, place, dtype, op, tokens) if step.spec.workload]
        one_of_each = {(step.spec, step.dtype): step for step in steps}.values()
        steps += [replace(step, workloads=layers) for step in one_of_each for layers in _inner_norms(step.spec, model)]
        sizes = [replace(step, workloads=layers) for step in one_of_each for layers in _all_sizes(step.spec, model)]
        build = partial(_build, masks, is_elsewhere=bool(gpu))
        jobs = [partial(build, step) if gpu else partial(_run, masks, step) for step in steps]
        jobs += [partial(build, step) for step in sizes]
        reports = machine.side_by_side(lambda job: job(), jobs)
        ready = dict.fromkeys(
            (why.op, why.device, why.dtype, str(why.backend))
            for report in shared.progress(reports, "building", len(jobs))
            for why in report
        )
    if not ready:
        raise NoBackendError(f"nothing was built: the model calls none of {', '.join(op or ['the operators'])}")
    header = ("op", "device", "dtype", "backend")
    if as_json:
        return shared.print_json([dict(zip(header, row, strict=True)) for row in ready])
    shared.print_table(header, ready)
    if gpu and "triton" in (row[-1] for row in ready):
        print("Triton compiles its kernels at their first call, on the GPU's machine.")
    return None


def _all_sizes(spec: OpSpec, model: Model) -> Iterator[list[Workload]]:
    if spec.name in ("attention", "paged_attention"):
        sizes = [*product(SEQUENCES, QUERIES), *product(PROMPTS, [1])]
        for size, shared_context in product(sizes, SHARED_CONTEXTS if spec.name == "paged_attention" else [0]):
            yield [replace(layer, context=256, shared_context=shared_context) for layer in model.at(spec.name, *size)]


def _inner_norms(spec: OpSpec, model: Model) -> Iterator[list[Workload]]:
    """Those of another width than the hidden size."""
    if spec.name == "rms_norm":
        layers = (*model.layers, *model.sparse_layers)
        inner = (each for it in layers for each in (it.query_latent_size, it.latent_size, it.qk_norm * it.head_size))
        for width in dict.fromkeys(filter(None, (*inner, *model.norm_sizes))):
            yield [replace(model.common, hidden_size=width)]


def _run(masks: Sequence[str], step: Step) -> list[Explanation]:
    return registry.warmup((step.spec.name, call) for call in forms(step.spec, step.calls(), masks))


def _build(masks: Sequence[str], step: Step, is_elsewhere: bool) -> list[Explanation]:
    """Nothing runs. For a GPU that is elsewhere, a missing or failing compiler is an error."""
    selector, policy, whys = state.selector(step.spec), state.policy().on(step.device), []
    for arguments in forms(step.spec, without_data(step), masks):
        call = as_if_on(step.device, step.spec, arguments)
        whys.append(why := selector.explain(policy, call))
        if why.backend == "cuda" or (why.backend and not is_elsewhere):
            implementation = selector.demand(policy, call)
            try:
                implementation.bind(call)
            except Exception as error:  # from an import or a compiler
                failure = state.editor.mark_failed(implementation, f"preparing {why.op}", error)
                if is_elsewhere:
                    raise NoBackendError(f"{implementation.name}: {failure}") from None
        elif is_elsewhere and isinstance(reason := why.rejected.get("cuda"), MissingTool):
            raise NoBackendError(f"cannot build {why.op}: {reason}")
    return whys


def forms(spec: OpSpec, calls: list[Arguments], masks: Sequence[str] = ()) -> list[Arguments]:
    """The calls, and the other ways in which engines make them. Each is a different kernel."""
    calls = list(calls)
    calls += [call | {"positions": call["positions"][0]} for call in calls if call.get("sections")]  # text alone
    calls += [call | {INPLACE: not call[INPLACE]} for call in calls if INPLACE in call]
    calls += [  # vLLM's table has the model's dtype
        call | {"cos_sin_cache": call["cos_sin_cache"].to(call[spec.primary].dtype)}
        for call in calls
        if "cos_sin_cache" in call
    ]
    calls += [  # the delta rule on finished gates
        call | {"log_decay": call["log_decay"].float(), "a_log": None, "dt_bias": None, "sigmoid_beta": False}
        for call in calls
        if "a_log" in call
    ]
    for mask in masks:
        calls += [call | {mask: _mask(mask, call)} for call in calls if mask in call]
    return calls


def _mask(name: str, call: Arguments) -> object:
    rows = call["query"].shape[:-2]
    if name == "key_range":
        return call["query"].new_zeros(*rows, 2, dtype=torch.int32)
    if name == "tree_mask":
        return call["query"].new_ones(1, dtype=torch.bool).expand(*rows, *rows)
    return True
