"""What can be said of opreg's requirements without a package index. resolution.py has the whole proof."""

import tomllib

import pytest
from packaging.requirements import Requirement

from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
REQUIREMENTS = [Requirement(line) for lines in (PROJECT["dependencies"], *EXTRAS.values()) for line in lines]
CONSTRAINTS = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
PINS_OF_VLLM_0_35 = ["torch==2.14.0", "apache-tvm-ffi==0.1.11", "flashinfer-python==0.7.6.post1"]


def test_only_developers_ask_for_triton_and_they_take_any_version():
    (triton,) = [requirement for requirement in REQUIREMENTS if requirement.name == "triton"]
    assert triton in map(Requirement, EXTRAS["dev"])
    assert not triton.specifier


@pytest.mark.parametrize("pin", ["torch==2.9.0", *PINS_OF_VLLM_0_35, *CONSTRAINTS])
def test_our_bounds_admit(pin):
    name, version = pin.split("==")
    (ours,) = [requirement for requirement in REQUIREMENTS if requirement.name == name]
    assert version in ours.specifier
