"""The built-in operators as importable, documented, typed functions."""

import doctest
import inspect
import re
import typing
from importlib import metadata

import pytest

import opreg
from opreg.config.schema import Config
from opreg.runtime import operators
from opreg.runtime.dispatch.state import state
from opreg.runtime.registry import ConfigKeys
from support import ROOT, python

SPECS = state.catalog.specs()
PROGRAM = """
import opreg, torch
from opreg import registry
x = torch.ones(1)
batch = opreg.PagedBatch(x, x)
out: torch.Tensor = opreg.paged_attention(x, x, x, batch, soft_cap=3.0)
pair: tuple[torch.Tensor, torch.Tensor] = registry.get("attention", backend="torch")(x, x, x, return_lse=True)
pair = opreg.rope(x, x, x, 2, x)
registry.get("a_plugins_operator")("anything")
registry.use(prefer=["torch"], verify=True)
version: str = opreg.__version__
opreg.transformers.apply
registry.get("rope")("nonsense", softcap=3)  # wrong
registry.use(prefr=3)  # wrong
opreg.PagedBach  # wrong
opreg.attention(x, x, x, softcap=3.0)  # wrong
opreg.kv_cache_write(x, x, x, x, x, layout="nhd")  # wrong
registry.get("merge_attention")(x, x)  # wrong
pair = opreg.rope(x, x, None, 2, x)  # wrong
"""


@pytest.mark.parametrize("op", SPECS)
def test_each_is_importable_and_is_what_the_registry_returns(op):
    assert op in opreg.__all__
    assert getattr(opreg, op) is opreg.registry.get(op)


@pytest.mark.parametrize("op", SPECS)
def test_its_docstring_names_its_arguments_and_its_example_runs(op):
    text, parameters = getattr(opreg, op).__doc__, list(inspect.signature(getattr(opreg, op)).parameters)
    described = re.findall(r"^ +(\w+): ", text, re.MULTILINE)
    assert described == (parameters[: parameters.index("soft_cap")] if op == "attention_backward" else parameters)
    results = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, {}, op, None, None))
    assert (results.failed, results.attempted > 2) == (0, True)


@pytest.mark.parametrize("op", SPECS)
def test_its_type_has_the_references_parameters(op):
    call = operators.__annotations__[op].__call__
    declared = (typing.get_overloads(call) or [call])[-1]
    hints = typing.get_type_hints(declared)
    for options in typing.get_args(hints.pop("options", None)):
        hints |= typing.get_type_hints(options)
    expected = SPECS[op].annotations
    assert {
        name: expected["key"] if hint is operators.Key else hint for name, hint in hints.items() if name != "return"
    } == (expected)


def test_use_is_typed_with_the_configs_keys():
    assert ConfigKeys.__annotations__.keys() == Config.model_fields.keys()


def test_the_version_is_the_packages():
    assert opreg.__version__ == metadata.version("opreg")


def test_mypy_rejects_wrong_calls_and_only_those(monkeypatch):
    pytest.importorskip("mypy")
    monkeypatch.chdir(ROOT)  # for the settings and the cache of `make lint`
    (program := ROOT / "build" / "typed_program.py").parent.mkdir(exist_ok=True)
    program.write_text(PROGRAM)
    report = python("-m", "mypy", program).stdout
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), start=1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"typed_program.py:(\d+): error", report))) == wrong, report
