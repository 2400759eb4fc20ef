"""Options that several commands take, and how commands print."""

import functools
import inspect
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TypeVar

import torch
import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from opreg.core import machine
from opreg.core.dtypes import parse_dtype
from opreg.core.errors import ConfigError, InvalidInputError, unknown
from opreg.core.machine import is_device
from opreg.core.spec import OpSpec
from opreg.runtime.dispatch.state import state
from opreg.runtime.operators import registry

Item = TypeVar("Item")
Command = Callable[..., None]

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default the first GPU, if there is one.")]
Gpu = Annotated[str | None, typer.Option(help=f"For this GPU, be it here or not: {', '.join(machine.KNOWN_GPUS)}.")]
Dtypes = Annotated[list[str] | None, typer.Option(help="Repeat it for several. By default the model's, or bfloat16.")]
Ops = Annotated[list[str] | None, typer.Option(help="Only this operator; repeat it for several.")]
Backends = Annotated[list[str] | None, typer.Option(help="Only this backend; repeat it for several.")]


def taking(group: Callable[..., Any], name: str | None = None) -> Callable[[Command], Command]:
    """Give a command the options of `group`, which runs first. The command's argument `name` gets its result."""

    def decorate(command: Command) -> Command:
        theirs = inspect.signature(group).parameters
        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name]

        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def combined(**given: Any) -> None:
            result = group(**{key: given.pop(key) for key in theirs})
            command(**given, **({name: result} if name else {}))

        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *theirs.values())]
        combined.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        combined.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return combined

    return decorate


def setup(
    config: Annotated[str | None, typer.Option(help="A config file, or the name of a ready one.")] = None,
    imports: Annotated[
        list[Path] | None, typer.Option("--import", help="A Python file that registers backends or operators.")
    ] = None,
) -> None:
    for path in imports or ():
        try:
            source = SourceFileLoader(f"opreg_import_{len(sys.modules)}", str(path))
            module = sys.modules[source.name] = ModuleType(source.name)
            module.__file__ = str(path)
            source.exec_module(module)
        except Exception as error:  # the user's own code
            raise ConfigError(f"importing {path} failed: {type(error).__name__}: {error}") from None
    registry.configure(config)


def device_of(name: str | None, advice: str = "") -> torch.device:
    if name is None:
        return machine.devices()[min(1, torch.cuda.device_count())]
    if not is_device(plain := name.strip().lower()):
        raise InvalidInputError(unknown("device", name, map(str, machine.devices())))
    device = torch.device(plain)
    if absent := machine.missing_device(device):
        raise InvalidInputError(f"{absent}; {advice}" if advice else absent)
    try:
        return torch.empty(0, device=device).device
    except Exception:  # torch raises a different error for each kind of device that it lacks
        raise InvalidInputError(f"this torch has no {device.type} device") from None


@contextmanager
def device_or_gpu(device: str | None, gpu: str | None) -> Iterator[torch.device]:
    """The device of `--device` or, for as long as this lasts, a stand-in for the GPU of `--gpu`."""
    if not gpu:
        yield device_of(device, "for one that is elsewhere, use --gpu")
        return
    if (plain := gpu.lower().replace("-", "").replace(" ", "")) not in machine.KNOWN_GPUS:
        raise InvalidInputError(unknown("GPU", gpu, machine.KNOWN_GPUS))
    if device is not None and not device.strip().lower().startswith("cuda"):
        raise InvalidInputError(f"--gpu describes a CUDA device, so --device cannot be {device}")
    with machine.imagining(machine.KNOWN_GPUS[plain]):
        yield torch.device("cuda", 0)


def device_with_values(name: str | None) -> torch.device:
    """For a command that checks results."""
    if (device := device_of(name)).type == "meta":
        raise InvalidInputError("the meta device holds no values, so nothing can be checked on it")
    return device


def dtype_of(name: str) -> torch.dtype:
    try:
        return parse_dtype(name)
    except ValueError as error:
        raise InvalidInputError(str(error)) from None


def specs_of(names: Sequence[str] | None) -> list[OpSpec]:
    return [state.catalog.spec(name) for name in dict.fromkeys(lowered(names) or state.catalog.specs())]


def lowered(names: Sequence[str] | None) -> list[str]:
    return [part.strip().lower() for name in names or () for part in name.split(",")]


def counts(option: str, text: str, most: int) -> list[int]:
    """Numbers separated by commas."""
    try:
        numbers = [int(part) for part in text.strip("[]() ").split(",")]
    except ValueError:
        numbers = [0]
    if not all(0 < number <= most for number in numbers):
        raise InvalidInputError(f"{option} is {text!r}, but must be numbers from 1 to {most} with commas between")
    return numbers


def progress(items: Iterable[Item], what: str, total: int | None = None) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, what, total=total, console=console, transient=True, disable=not console.is_terminal)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table, "")


def print_json(facts: object) -> None:
    def finite(value: Any) -> Any:  # JSON has no infinity
        if isinstance(value, dict):
            return {key: finite(each) for key, each in value.items()}
        if isinstance(value, (list, tuple)):
            return list(map(finite, value))
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(facts), indent=2))
