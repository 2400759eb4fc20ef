"""The extra `cuda` is all that the CUDA backend needs to build. `make test-install` runs this file.

It needs a package index, so pytest does not find it by its name.
"""

import os
import tomllib

import pytest

from support import ROOT, python

(EXTRA,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cuda"]


@pytest.mark.parametrize("pins", [["cuda-toolkit==13.0.3.0"], []], ids=["as torch pins it", "newest"])
def test_nvcc_from_the_wheels_builds_without_the_machines_toolkit(pins, tmp_path):
    site = tmp_path / "site"
    assert (run := python("-m", "pip", "install", "--target", site, EXTRA, *pins)).returncode == 0, run.stderr
    environment = {
        "PYTHONPATH": site,
        "OPREG_CACHE_DIR": tmp_path / "kernels",
        "CUDA_HOME": tmp_path / "absent",
        "PATH": os.defpath,
        "LIBRARY_PATH": "",
        "CPATH": "",
    }
    found = python("-c", "from opreg_cuda import nvcc; print(nvcc.find())", **environment)
    assert found.stdout.startswith(str(site))
    run = python("-m", "opreg", "warmup", "--gpu", "h100", "--op", "paged_attention,rms_norm", "--json", **environment)
    assert run.returncode == 0, run.stderr
    assert list((tmp_path / "kernels").glob("hopper-*-sm_90a_cuda13-*.so"))
