"""How CXX is read."""

import shutil

import pytest
import torch

from opreg import kit, registry
from opreg_cpp import compiler
from support import case_arguments


@pytest.mark.parametrize(
    ("named", "words"),
    [
        ("", ["c++"]),
        ("c++ -x c++\r", ["c++", "-x", "c++"]),
        ("./my tools/cc", ["{}/my tools/cc"]),
        ("env './my tools/cc' -g", ["env", "{}/my tools/cc", "-g"]),
        ("~/'my tools'/cc", ["{}/my tools/cc"]),
    ],
)
def test_cxx_means_the_same_in_the_builds_own_folder(tmp_path, monkeypatch, named, words):
    (tmp_path / "my tools").mkdir()
    (tmp_path / "my tools" / "cc").symlink_to(shutil.which("c++"))
    monkeypatch.setattr("opreg.core.paths._working_folders", [])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CXX", named)
    assert kit.cxx_command() == [word.format(tmp_path) for word in words]
    assert compiler.unavailable(torch.device("cpu")) is None


@pytest.mark.parametrize(
    ("named", "reason"),
    [
        ("'c++", "no closing quotation"),
        ("''", "no C++ compiler ''"),
        ("/", "no C++ compiler '/'"),
        ("x" * 9999, "no C"),
    ],
    ids=["open quote", "empty word", "folder", "long"],
)
def test_an_unusable_cxx_is_named_and_torch_serves(scratch_registry, monkeypatch, tmp_path, named, reason):
    monkeypatch.setenv("OPREG_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", named)
    why = registry.get("rope").explain(**case_arguments("rope"))
    assert why.backend == "torch"
    assert reason in why.rejected["cpp"]
    assert len(why.rejected["cpp"]) < 300
