"""Today's public names, each with the parameters, flags or keys that it takes."""

import inspect
from importlib import import_module, resources

import torch
import typer

from opreg import cli, ops, registry
from opreg.config import schema, sources
from opreg.runtime.backends.selection import Explanation, Report

MODULES = ("opreg", "opreg.flash_attn", "opreg.flash_attn_interface", "opreg.kit")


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


def config_keys():
    def keys(model):
        return [
            [name, "KEY", "required" if field.is_required() else repr(field.default)]
            for name, field in model.model_fields.items()
        ]

    ready = sorted(path.name for path in resources.files("opreg_configs").iterdir() if path.name.endswith(".toml"))
    return {
        "config": keys(schema.ConfigFile),
        "config [[rules]]": keys(schema.Rule),
        "config [made_on]": keys(schema.MadeOn),
        "config from the environment": [[name, "KEY", "None"] for name in sources.VARIABLES],
        "ready configs": [[name, "FILE", ""] for name in ready],
    }


def surface():
    operators = [spec.name for spec in ops.specs()]
    modules = map(import_module, MODULES)
    things = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    things |= {f"registry.get({name!r})": registry.get(name) for name in operators}
    things |= {"explain()": Explanation, "report()": Report()}
    things |= {"opreg.testing.parity_test": import_module("opreg.testing").parity_test}
    things |= {"opreg.transformers.apply": import_module("opreg.transformers").apply}
    found = {name: entry for prefix, thing in things.items() for name, entry in members(prefix, thing)}
    for name in operators:
        arguments = getattr(torch.ops.opreg, name).default._schema.arguments
        found[f"torch.ops.opreg.{name}"] = [
            [each.name, "POSITIONAL_OR_KEYWORD", "some" if each.has_default_value() else "required"]
            for each in arguments
        ]
    return found | dict(flags("$ opreg", typer.main.get_command(cli.app))) | config_keys()
