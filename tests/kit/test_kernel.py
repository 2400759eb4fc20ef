"""A kernel's signature in Python, and the fields that its C++ side reads."""

from typing import Protocol

import pytest
import torch
from torch import Tensor

from opreg import ConfigError, kit

TOOLCHAIN = kit.Toolchain(("c++", "-std=c++17", "-shared", "-fPIC"), "")
SOURCE = """
#include "kernel.h"
void opreg::run(const Arguments& a) {
  const double fields[] = {
      a.extra ? *a.extra.data<float>() : -1, a.flag * 1.0, a.count * 1.0, a.most.value_or(-1) * 1.0, a.factor,
      a.cap.value_or(-1), a.scale.tensor ? *a.scale.tensor.data<float>() : a.scale.real.value_or(-1), a.last};
  for (int i = 0; i < 8; ++i) a.out.data<double>()[i] = fields[i];
}
"""


class Echo(Protocol):
    def __call__(
        self,
        out: Tensor,
        extra: Tensor | None,
        flag: bool,
        count: int,
        most: int | None,
        factor: float,
        cap: float | None,
        scale: float | Tensor | None = None,
        last: float = 0.25,
        /,
    ) -> None: ...


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    source = tmp_path_factory.mktemp("sources") / "echo.cpp"
    source.write_text(SOURCE)
    return kit.load_kernel(Echo, source, TOOLCHAIN)


@pytest.mark.parametrize(
    ("given", "fields"),
    [
        ((None, False, 2**40, None, 3, None), [-1, 0, 2**40, -1, 3, -1, -1, 0.25]),
        ((torch.tensor([7.0]), True, -5, 0, 0.5, 1e300, 2.0), [7, 1, -5, 0, 0.5, 1e300, 2, 0.25]),
        ((None, True, 1, 9, 1.0, 0, torch.tensor(4.0), 6), [-1, 1, 1, 9, 1, 0, 4, 6]),
    ],
)
def test_each_argument_arrives_in_the_field_of_its_name(echo, given, fields):
    out = torch.zeros(8, dtype=torch.float64)
    echo(out, *given)
    assert out.tolist() == fields


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("out", None), ("extra", 1.0), ("flag", 1), ("count", 1.0), ("most", True), ("factor", None), ("scale", "2")],
)
def test_a_wrong_type_is_refused_by_name_before_the_kernel_runs(echo, name, wrong):
    out = torch.zeros(8, dtype=torch.float64)
    right = {"out": out, "extra": None, "flag": True, "count": 1, "most": 1, "factor": 1, "cap": 1, "scale": 1}
    with pytest.raises(TypeError, match=f"argument {name} must be"):
        echo(*(right | {name: wrong}).values())
    assert not out.any()


@pytest.mark.parametrize("count", [0, 6, 10])
def test_a_wrong_count_is_refused(echo, count):
    with pytest.raises(TypeError, match=f"takes 7 to 9 arguments, not {count}"):
        echo(*[None] * count)


def by_keyword(self, x: int): ...
def of_text(self, x: str, /): ...
def without_annotation(self, x, /): ...
def with_a_foreign_default(self, x: int = 0.5, /): ...


@pytest.mark.parametrize(
    ("stub", "complaint"),
    [
        (by_keyword, "x must be positional-only"),
        (of_text, "x must be annotated with one of"),
        (without_annotation, "x must be annotated with one of"),
        (with_a_foreign_default, "x cannot default to 0.5"),
    ],
)
def test_a_signature_that_has_no_struct_is_refused(stub, complaint, tmp_path):
    with pytest.raises(ConfigError, match=complaint):
        kit.load_kernel(type("Kernel", (), {"__call__": stub}), tmp_path / "none.cpp", TOOLCHAIN)
