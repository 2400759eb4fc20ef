"""Cases of `gated_delta_rule`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opreg.core.inputs import Inputs
from opreg.core.spec import Arguments, Case
from opreg.ops.makers import Maker, spread
from opreg.ops.recurrent.cases.batches import DECODES, DRAFTS, MIXED, PREFIXES, Step, in_a_huge_pool, shared_cases
from opreg.ops.workload import Workload

PLAIN, PROMPT = Step(), Step((140, 1))


def call(
    inputs: Inputs,
    step: Step = PLAIN,
    heads: tuple[int, int] = (1, 2),
    sizes: tuple[int, int] = (64, 32),
    *,
    gates_channels: bool = False,
    has_raw_gates: bool = False,
    state_dtype: torch.dtype | None = torch.float32,
    **options: Any,
) -> Arguments:
    """The query, key and value are views of one convolution's output. Decays range from 1 to about a half."""
    shapes = (heads[0], sizes[0]), (heads[0], sizes[0]), (heads[1], sizes[1])
    widths = [count * size for count, size in shapes]
    parts = inputs.normal(step.tokens, sum(widths)).split_with_sizes(widths, dim=1)
    query, key, value = (part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
    gate = (heads[1], sizes[0]) if gates_channels else (heads[1],)
    gates = {"log_decay": inputs.normal(step.tokens, *gate), "beta": inputs.normal(step.tokens, heads[1], std=2)}
    if has_raw_gates:
        a_log = inputs.normal(heads[1], dtype=torch.float32).sub_(3)
        gates |= {"a_log": a_log, "dt_bias": inputs.normal(*gate, std=2)}
        options["sigmoid_beta"] = True
    else:
        gates["log_decay"] = inputs.tensor(-(gates["log_decay"].float() - 4).exp(), torch.float32)
        gates["beta"].sigmoid_()
    state = step.pool(inputs, (heads[1], sizes[1], sizes[0]), state_dtype, std=0.3)
    return {"query": query, "key": key, "value": value, **gates, "state": state, "batch": step.batch(inputs), **options}


kda = partial(call, gates_channels=True)


def _edited(edit: Callable[[Arguments], object], make: Callable[..., Arguments] = call, **options: Any) -> Maker:
    def made(inputs: Inputs) -> Arguments:
        edit(arguments := make(inputs, PROMPT, **options))
        return arguments

    return made


def _decay_strongly(arguments: Arguments) -> None:
    """Beside the usual weak decays, whose differences must not drown in the sums."""
    log_decay = arguments["log_decay"]
    log_decay[3, ..., ::2], log_decay[20:50, ..., 1::2], log_decay[70], log_decay[140] = -1e30, -60, -torch.inf, -1e4


def _repeat_one_key(arguments: Arguments) -> None:
    """Each token undoes the last, which is the hardest system for a chunk to solve."""
    arguments["key"][:] = arguments["key"][0].clone()
    arguments["query"] += arguments["key"]
    arguments["beta"].fill_(1)
    arguments["log_decay"].zero_()


def _vary_the_keys_lengths(arguments: Arguments) -> None:
    for name in ("query", "key"):
        arguments[name][::3] *= 300
        arguments[name][1::3] *= 0.01
        arguments[name][::10] = 0
    arguments["value"] *= 100


def _shorten_the_keys(arguments: Arguments) -> None:
    arguments["key"] *= 0.1


def _with_keys_first(inputs: Inputs, step: Step) -> Arguments:
    """The state as transformers keeps it."""
    arguments = call(inputs, step)
    out = inputs.empty(step.tokens, 2, 3 * 32)[..., 32:64]
    return arguments | {"state": inputs.tensor(arguments["state"].mT, torch.float32).mT, "out": out}


def _with_nan_in_a_neighbour(inputs: Inputs) -> Arguments:
    arguments = call(inputs, Step((20, 20, 1, 20)))
    for name in ("query", "key", "value", "log_decay", "beta"):
        arguments[name][20:41] = torch.nan
    return arguments


_qwen = partial(call, heads=(2, 4), sizes=(128, 128))
_kimi = partial(kda, heads=(2, 2), sizes=(128, 128))
_few_dtypes = partial(Case, dtypes=[torch.float32, torch.bfloat16])

CASES = (
    *shared_cases(call),
    Case("Qwen's sizes", partial(_qwen, step=PROMPT, has_raw_gates=True), replay=True),
    Case("Qwen's decodes", partial(_qwen, step=DECODES, has_raw_gates=True)),
    Case("Kimi's sizes", partial(_kimi, step=PROMPT, has_raw_gates=True)),
    Case("a gate for each channel", partial(kda, step=MIXED), replay=True),
    _few_dtypes("a gate for each channel, decodes", partial(kda, step=DECODES)),
    _few_dtypes("a gate for each channel, saved prefixes", spread(partial(kda, step=PREFIXES))),
    Case("the state in the query's dtype", partial(call, step=MIXED, state_dtype=None)),
    _few_dtypes("the state in the query's dtype, drafts", partial(call, step=DRAFTS, state_dtype=None)),
    Case("keys first in the state", partial(_with_keys_first, step=PROMPT)),
    _few_dtypes("OLMo's sizes, group of 3", partial(call, step=PROMPT, heads=(1, 3), sizes=(96, 192))),
    Case("keys of 32, group of 5", partial(call, step=PROMPT, heads=(2, 10), sizes=(32, 72))),
    _few_dtypes("keys of 256", partial(call, heads=(1, 1), sizes=(256, 40))),
    _few_dtypes("odd sizes", partial(call, step=PROMPT, heads=(3, 3), sizes=(21, 13))),
    Case("not normalised, own scale", _edited(_shorten_the_keys, normalize=False, scale=-0.7)),
    Case("strong decays", _edited(_decay_strongly)),
    Case("strong decays of channels", _edited(_decay_strongly, kda)),
    Case("one key throughout", _edited(_repeat_one_key)),
    Case("long, short and zero keys", _edited(_vary_the_keys_lengths)),
    Case("beta up to 2", _edited(lambda arguments: arguments["beta"].mul_(2))),
    Case("NaN stays in its sequence", _with_nan_in_a_neighbour),
    Case("a long prompt", partial(_qwen, step=Step((2500,)), heads=(16, 32)), large=True),
    Case("ragged prompts", partial(_qwen, step=Step((700, 1, 37, 256, 1, 900, 65)), heads=(16, 32)), large=True),
    Case("Kimi's ragged prompts", partial(_kimi, step=Step((700, 1, 37, 256)), heads=(32, 32)), large=True),
    in_a_huge_pool(call),
)


def workload(inputs: Inputs, model: Workload) -> Arguments | None:
    if (layer := model.recurrence) is None:
        return None
    return call(
        inputs, Step.of(model), layer.heads, layer.sizes, gates_channels=layer.gates_channels, has_raw_gates=True
    )
