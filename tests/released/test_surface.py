"""Whatever a release made public still takes the calls that it took. Names, options and flags may only be added.

`python tests/released/test_surface.py` prints today's surface. A release saves that as its own `surface.json`.
"""

import inspect
import json
from pathlib import Path

import pytest
import torch
import typer

import opreg
import opreg.testing
from opreg import cli, registry

RELEASES = {path.parent.name: path for path in Path(__file__).parents[1].glob("data/release-*/surface.json")}
OPERATORS = ("rope", "mrope", "kv_cache_write", "rope_kv_write", "attention", "paged_attention", "merge_attention")


def parameters(function):
    """[name, kind, default], where a default that is no literal only counts as present."""

    def default(value):
        is_literal = isinstance(value, (bool, int, float, str, type(None)))
        return "required" if value is inspect.Parameter.empty else repr(value) if is_literal else "some"

    return [[p.name, p.kind.name, default(p.default)] for p in inspect.signature(function).parameters.values()]


def members(prefix, thing):
    """The thing itself if it can be called, and the public members that opreg gave its class."""
    kind = thing if isinstance(thing, type) else type(thing)
    if isinstance(thing, type) and issubclass(thing, Exception):
        yield prefix, [[base.__name__, "BASE", ""] for base in thing.__mro__]
        return
    yield prefix, parameters(thing) if callable(thing) else []
    for base in kind.__mro__:
        for name in vars(base) if base.__module__.startswith("opreg") else ():
            if not name.startswith("_") and name != "kind":  # a cache key, which no page shows
                member = getattr(kind, name)
                yield f"{prefix}.{name}", parameters(member) if callable(member) else []


def flags(prefix, command):
    def entry(flag, option):
        return [flag, "MANY" if option.multiple else "ONE", "required" if option.required else repr(option.default)]

    yield prefix, [entry(flag, option) for option in command.params for flag in option.opts]
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{prefix} {name}", inner)


def surface():
    things = {f"opreg.{name}": getattr(opreg, name) for name in opreg.__all__}
    things |= {f"registry.get({name!r})": registry.get(name) for name in OPERATORS}
    things |= {"opreg.testing.parity_test": opreg.testing.parity_test}
    things |= {"opreg.transformers.apply": opreg.transformers.apply}
    found = {name: entry for prefix, thing in things.items() for name, entry in members(prefix, thing)}
    for name in OPERATORS:
        schema = getattr(torch.ops.opreg, name).default._schema
        found[f"torch.ops.opreg.{name}"] = [
            [each.name, "POSITIONAL_OR_KEYWORD", "some" if each.has_default_value() else "required"]
            for each in schema.arguments
        ]
    return found | dict(flags("$ opreg", typer.main.get_command(cli.app)))


@pytest.fixture(scope="module")
def today():
    pytest.importorskip("transformers")
    return surface()


@pytest.mark.parametrize("release", RELEASES)
def test_no_name_is_gone(release, today):
    assert not json.loads(RELEASES[release].read_text()).keys() - today.keys()


@pytest.mark.parametrize("release", RELEASES)
def test_every_released_call_is_still_valid_and_means_the_same(release, today):
    def by_position(entries):
        return [name for name, kind, _ in entries if kind.startswith("POSITIONAL")]

    for name, old in json.loads(RELEASES[release].read_text()).items():
        new = today[name]
        assert by_position(new)[: len(by_position(old))] == by_position(old), name
        may_be_given = [entry[:2] for entry in new]
        assert all(entry[:2] in may_be_given if entry[2] == "required" else entry in new for entry in old), name
        assert not [entry for entry in new if entry not in old and entry[2] == "required"], name


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(surface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
