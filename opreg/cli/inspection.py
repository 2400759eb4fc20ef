"""`opreg info` and `opreg explain`."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer

from opreg.cli import shared
from opreg.cli.calls import ATTENTION, Model
from opreg.cli.model import MOST_TOKENS, model
from opreg.cli.steps import as_if_on, without_data
from opreg.config.policy import BUILT_IN, Policy
from opreg.config.schema import Config
from opreg.core import machine
from opreg.core.dtypes import dtype_name
from opreg.core.errors import InvalidInputError
from opreg.core.spec import OpSpec
from opreg.runtime.backends.selection import Explanation
from opreg.runtime.dispatch.state import state
from opreg.runtime.operators import registry
from opreg.tuning.measure import Step
from opreg.tuning.profile import versions


@shared.taking(shared.setup)
def info(device: shared.Device = None, as_json: shared.Json = False) -> None:
    """Versions, devices, the config in force, and which backend has which operator."""
    place = shared.device_of(device)
    policy, backends = state.policy().on(place), list(state.catalog.backends())
    facts: dict[str, Any] = {
        "versions": versions(),
        "devices": {str(each): machine.hardware(each) for each in machine.devices()},
        "cache": str(machine.cache_folder()),
        "config": {
            key: {"value": policy[key], "from": policy.origin(key)} for key in Config.model_fields if key != "rules"
        },
        "rules": [
            rule.model_dump(exclude_defaults=True) | {"from": source.name}
            for source in policy.sources
            for rule in source.config.rules
            if source.name != BUILT_IN
        ],
        "device": str(place),
        "operators": {
            spec.name: {name: _support(spec, name, place, policy) for name in backends}
            for spec in shared.specs_of(None)
        },
    }
    if as_json:
        return shared.print_json(facts)
    shared.print_table(["built on", "version"], facts["versions"].items())
    shared.print_table(["device", "hardware"], facts["devices"].items())
    settings = [[key, _in_words(setting["value"]), setting["from"]] for key, setting in facts["config"].items()]
    settings += [
        ["rule", ", ".join(f"{k} {_in_words(v)}" for k, v in rule.items() if k != "from"), rule["from"]]
        for rule in facts["rules"]
    ]
    shared.print_table(["key", "value", "from"], [*settings, ["build cache", facts["cache"], ""]])

    notes: dict[str, int] = {}

    def cell(name: str, support: dict[str, Any]) -> str:
        if not support["gap"]:
            return "yes"
        number = notes.setdefault(f"{name}: {support['gap']}", len(notes) + 1)
        return f"{'partly' if support['dtypes'] else 'no'} [{number}]"

    rows = [[op, *(cell(*each) for each in row.items())] for op, row in facts["operators"].items()]
    shared.print_table([f"on {place}", *backends], rows)
    print("".join(f"[{number}] {note}\n" for note, number in notes.items()), end="")
    return None


@shared.taking(shared.setup)
@shared.taking(model, "model")
def explain(
    op: Annotated[str, typer.Argument(help="The operator.")],
    model: Model,
    device: shared.Device = None,
    gpu: shared.Gpu = None,
    dtype: shared.Dtypes = None,
    tokens: Annotated[int, typer.Option(min=1, max=MOST_TOKENS, help="In the call.")] = 1,
    graph: Annotated[bool, typer.Option(help="Choose as while a CUDA graph is captured.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Which backend would serve a model's call, and why each other would not. Builds, allocates and runs nothing."""
    spec = shared.specs_of([op])[0]
    with shared.device_or_gpu(device, gpu) as place, registry.use(graph_safe=True) if graph else nullcontext():
        layers = model.at(spec.name, tokens)
        whys = [why for each in model.dtypes(dtype) for why in _explanations(Step(spec, place, each, layers))]
    unserved = model.unserved if spec.name in ATTENTION or not whys else ()
    if not (whys or unserved):
        hint = "mrope needs --sections, MLA --latent-size, and the delta rule a --model-config that has it"
        raise InvalidInputError(f"this model never calls {spec.name}; {hint}")
    if as_json:
        nothing = Explanation(spec.name, str(place), dtype_name(model.dtypes(dtype)[0]), None, {})
        shared.print_json([*map(asdict, whys), *(asdict(nothing) | asdict(each) for each in unserved)])
    else:
        print("\n".join(dict.fromkeys(map(str, [*unserved, *whys]))))
        if whys and spec.name in ATTENTION and "sinks" in model.unknown and not layers[0].sinks:
            print("The config does not say whether attention has sinks. If it has, pass --sinks.")


def _explanations(step: Step) -> Iterator[Explanation]:
    for arguments in without_data(step):
        yield state.selector(step.spec).explain(
            state.policy().on(step.device), as_if_on(step.device, step.spec, arguments)
        )


def _support(spec: OpSpec, backend: str, device: torch.device, policy: Policy) -> dict[str, Any]:
    gaps = {dtype: state.selector(spec).declines_all(backend, device, dtype) for dtype in spec.dtypes}
    if backend in policy["disable"]:
        gaps = dict.fromkeys(spec.dtypes, f"disabled by {policy.origin('disable')}")
    served = [dtype_name(dtype) for dtype, gap in gaps.items() if not gap]
    # With no dtype served, a 16-bit one tells of the machine rather than of float32.
    return {"dtypes": served, "gap": next(filter(None, reversed(gaps.values())), None)}


def _in_words(value: object) -> str:
    return ", ".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
