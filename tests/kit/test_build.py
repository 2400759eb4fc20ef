"""The build that `cuda` and `cpp` share, on a source that compiles quickly."""

import logging
import os
import signal
import subprocess
import sys
import time

import pytest

from opreg import kit, registry
from opreg.kit import kernel
from support import case_arguments

SOURCE = """
#include <stdexcept>
#include "kernel.h"
#include "word.h"
void opreg::run(const Arguments&) { throw std::runtime_error(WORD); }
"""
COMMAND = ["c++", "-std=c++17", "-shared", "-fPIC"]
LOAD = """
import pathlib, sys
from opreg import kit
from opreg.kit import kernel
class Word:
    def __call__(self): ...
kernel.load_kernel(Word, pathlib.Path(sys.argv[1]), kit.Toolchain(tuple(sys.argv[2:]), ""))
"""


class Word:
    def __call__(self): ...


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("OPREG_CACHE_DIR", str(tmp_path / "a cache; $HOME"))
    (folder := tmp_path / "my sources").mkdir()
    (folder / "word.h").write_text('#define WORD "first"\n')
    (folder / "kernel.cpp").write_text(SOURCE)
    return folder / "kernel.cpp"


def word(source, command=COMMAND, identity=""):
    kernel._module.cache_clear()  # as in a new process
    with pytest.raises(RuntimeError) as raised:
        kernel.load_kernel(Word, source, kit.Toolchain(tuple(command), identity))()
    return str(raised.value)


def test_a_module_is_built_once_and_again_when_a_header_or_the_compiler_changes(source, caplog):
    caplog.set_level(logging.WARNING)
    assert [word(source), word(source)] == ["first", "first"]
    assert caplog.text.count("building kernel.cpp") == 1
    source.with_name("word.h").write_text('#define WORD "second"\n')
    assert [word(source), word(source, identity="a later compiler")] == ["second", "second"]
    assert caplog.text.count("building kernel.cpp") == 3


def test_a_loaded_module_is_found_again_without_reading_its_sources(source):
    word(source)
    source.with_name("word.h").unlink()
    with pytest.raises(RuntimeError, match=r"^first$"):
        kernel.load_kernel(Word, source, kit.Toolchain(tuple(COMMAND), ""))()


def test_two_processes_build_once(source):
    processes = [
        subprocess.Popen([sys.executable, "-c", LOAD, source, *COMMAND], stderr=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    assert sum(process.communicate()[1].count(f"building {source.name}") for process in processes) == 1
    assert [process.returncode for process in processes] == [0, 0]


def test_a_build_killed_while_it_writes_spoils_nothing(source, tmp_path):
    mark, compiler = tmp_path / "started", tmp_path / "compiler"
    hang_once = f'for last; do :; done; echo half > "$last"; touch "{mark}"; sleep 600'
    compiler.write_text(f'#!/bin/sh\nif [ ! -e "{mark}" ]; then {hang_once}; fi\nexec "$@"\n')
    compiler.chmod(0o755)
    process = subprocess.Popen([sys.executable, "-c", LOAD, source, compiler, *COMMAND], start_new_session=True)
    while not mark.exists() and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert word(source, [str(compiler), *COMMAND]) == "first"


def test_a_compiler_that_fails_is_reported_and_torch_serves(scratch_registry, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "c++ -include no-such-header.h")
    registry.get("rope")(**case_arguments("rope"))
    assert registry.report()[0].backend == "torch"
    assert "no-such-header.h" in caplog.text
