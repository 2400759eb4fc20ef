"""The build cache, when its files, its folder or the compiler misbehave. The compiler is a script, for speed."""

import errno
import os
import pwd
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from opreg import kit
from opreg.core import machine
from opreg.kit import build
from opreg.runtime.dispatch.state import state

CODE = b"machine code\n"
WRITE = 'for output; do :; done; echo machine code > "$output"'


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "a [cache]; $HOME"


@pytest.fixture
def compile_into(tmp_path):
    """Builds with a shell script as the compiler."""
    (tmp_path / "sources").mkdir()
    (source := tmp_path / "sources" / "kernel.cpp").touch()
    return lambda folder, script=WRITE: build.build(kit.Toolchain(("sh", "-c", script, "cc"), ""), source, folder)


@pytest.mark.parametrize("remains", [b"", CODE[:6], CODE.upper(), bytes(len(CODE)), CODE * 2])
def test_a_damaged_library_is_built_again(compile_into, cache, remains):
    compile_into(cache).write_bytes(remains)
    library = compile_into(cache)
    assert library.read_bytes() == CODE
    assert list(cache.glob("*.so")) == [library]


def test_a_link_to_nowhere_is_built_again(compile_into, cache):
    (library := compile_into(cache)).unlink()
    library.symlink_to("nowhere")
    assert compile_into(cache).read_bytes() == CODE


def test_the_folder_may_be_deleted_during_a_build(compile_into, cache, tmp_path):
    delete_once = f"if mkdir '{tmp_path}/deleted'; then rm -r '{cache}'; fi"
    library = compile_into(cache, f"{delete_once}; {WRITE}")
    assert (library.parent, library.read_bytes()) == (cache, CODE)


@pytest.mark.parametrize("name", ["file", "file/folder", "x" * 300], ids=["a file", "in a file", "too long"])
def test_a_folder_that_cannot_be_made_has_a_stand_in_and_one_warning(compile_into, tmp_path, caplog, name):
    (tmp_path / "file").write_text("mine")
    libraries = {compile_into(tmp_path / name) for _ in range(2)}
    assert [library.read_bytes() for library in libraries] == [CODE]
    assert (caplog.text.count("cannot use the build cache"), caplog.text.count("building")) == (1, 1)
    assert (tmp_path / "file").read_text() == "mine"


def test_a_full_folder_has_a_stand_in(compile_into, cache, caplog):
    fill = 'for output; do :; done; case "$PWD" in *cache]*) ln -s /dev/full "$output";; esac'
    library = compile_into(cache, f"{fill}; {WRITE}")
    assert library.read_bytes() == CODE
    assert os.strerror(errno.ENOSPC) in caplog.text
    assert [path.suffix for path in cache.iterdir()] in ([], [".lock"])


def test_a_read_only_folder_still_serves_what_it_holds(compile_into, cache, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    library, lock = compile_into(cache), build.FileLock
    monkeypatch.setattr(build, "FileLock", lambda path, **more: (refuse if cache in path.parents else lock)(path))
    assert compile_into(cache) == library
    assert compile_into(cache, f"true; {WRITE}").parent != cache


def test_the_next_build_removes_a_killed_ones_folder_but_not_a_live_ones(compile_into, cache, tmp_path):
    code = (
        "import sys, pathlib; from opreg import kit; from opreg.kit import build\n"
        "build.build(kit.Toolchain(('sh', '-c', 'touch started; sleep 600'), ''), *map(pathlib.Path, sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, tmp_path / "sources" / "kernel.cpp", cache]
    (mine := cache / "build-mine").mkdir(parents=True)
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            while not (marks := list(cache.glob("*/started"))) and process.poll() is None:
                time.sleep(0.05)
            compile_into(cache)
            assert marks[0].exists()
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    compile_into(cache, f"true; {WRITE}")
    assert [path for path in cache.iterdir() if path.is_dir()] == [mine]


def test_a_compiler_may_print_any_bytes(compile_into, cache):
    latin_1 = r"printf 'd\351j\340 vu'"
    assert kit.output_of("sh", "-c", latin_1).endswith(" vu")
    assert compile_into(cache, f"{latin_1} >&2; {WRITE}").read_bytes() == CODE
    with pytest.raises(RuntimeError, match=r"exited with 3:\nd.j. vu"):
        compile_into(cache, f"{latin_1} >&2; exit 3")


def test_a_compiler_that_writes_nothing_is_blamed_and_leaves_nothing(compile_into, cache, caplog):
    with pytest.raises(RuntimeError, match="wrote no library"):
        compile_into(cache, "true")
    assert "cannot use" not in caplog.text
    assert {path.suffix for path in cache.iterdir()} <= {".lock"}


def test_a_relative_cache_stays_where_it_was_first_found(tmp_path, monkeypatch):
    monkeypatch.setenv("OPREG_CACHE_DIR", tmp_path.name)
    monkeypatch.chdir(tmp_path.parent)
    first = machine.cache_folder()
    monkeypatch.chdir(tmp_path)
    assert first == machine.cache_folder() == tmp_path


@pytest.mark.parametrize("variable", ["opreg_cache_dir", "Opreg_Cache_Dir"])
def test_the_variables_letter_case_does_not_matter(tmp_path, monkeypatch, variable):
    monkeypatch.delenv("OPREG_CACHE_DIR", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    assert machine.cache_folder() == tmp_path


@pytest.mark.parametrize("named", ["", "~no-such-user/cache"])
def test_without_a_home_the_cache_is_temporary_and_the_config_loads(scratch_registry, monkeypatch, caplog, named):
    for variable in ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("OPREG_CACHE_DIR", named)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert machine.cache_folder().is_dir()
    assert "home folder that is unknown" in caplog.text
    scratch_registry.configure()
    assert state.policy()["prefer"] == ()


def test_a_relative_program_is_still_found_after_a_change_of_folder(tmp_path, monkeypatch):
    (tmp_path / "tools").mkdir()
    (program := tmp_path / "tools" / "my-shell").symlink_to(shutil.which("sh"))
    monkeypatch.chdir(tmp_path)
    first = kit.find_program("./tools/my-shell")
    monkeypatch.chdir("tools")
    assert Path(first) == Path(kit.find_program("./tools/my-shell")) == program
    assert kit.find_program("./tools") is None
