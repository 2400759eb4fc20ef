"""Status 1 means a mismatch, and nothing else."""

import os
import sys

import pytest

from opreg import cli


@pytest.mark.parametrize("options", [[], ["--json"], ["--help"]], ids=["rich", "print", "help"])
@pytest.mark.parametrize("buffering", [1, 2**20], ids=["lines", "blocks"])
def test_a_closed_pipe_ends_the_command_quietly(opreg_command, monkeypatch, options, buffering):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", sys.stderr)  # typer replaces both
        run = opreg_command("info", *options)
    assert (run.status, run.err) == (141, "")


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_output_to_a_full_disk_is_a_failure(opreg_command, monkeypatch):
    with os.fdopen(os.open("/dev/full", os.O_WRONLY), "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        run = opreg_command("info", "--json")
    assert run.status == 2
    assert "No space left" in run.err


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (ZeroDivisionError("x" * 10**6), "unexpected ZeroDivisionError: xxx"),
        (MemoryError(), "unexpected MemoryError"),
        (SystemExit(1), "sys.exit(1)"),
        (SystemExit("no licence"), "no licence"),
    ],
    ids=["a bug", "memory", "exit with 1", "exit with words"],
)
def test_anything_unexpected_is_one_short_line_and_status_2(opreg_command, monkeypatch, error, words):
    def fail(*_):
        raise error

    monkeypatch.setattr(cli.shared, "device_of", fail)
    run = opreg_command("info")
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert words in run.err
    assert len(run.err) < 1100


def test_a_huge_argument_is_refused_without_an_echo(opreg_command):
    run = opreg_command("explain", "rope", "--tokens", "9" * 100_000)
    assert (run.status, run.err) == (2, "error: an argument may have at most 4096 characters\n")


def test_a_path_of_any_bytes_is_printed(opreg_command, monkeypatch, tmp_path):
    monkeypatch.setenv("OPREG_CACHE_DIR", os.fsdecode(b"/caf\xe9"))
    with (tmp_path / "out").open("w", encoding="utf-8") as out, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        assert opreg_command("info").status == 0
    assert "/caf" in (tmp_path / "out").read_text()
