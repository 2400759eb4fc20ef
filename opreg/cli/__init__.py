"""The `opreg` command. Exit status: 0 for success, 1 for a mismatch, 2 for bad input or any other failure."""

import io
import os
import sys
import traceback
import warnings
from contextlib import suppress

import typer

from opreg.cli import compare, inspection, parity, tuning, warmup
from opreg.core.errors import InvalidInputError, OpregError, quoted, shortened

MISMATCH, FAILURE = 1, 2
CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended
LONGEST_ARGUMENT = 4096  # characters, as for a path on Linux

app = typer.Typer(
    help="See, check and tune the backends of opreg's operators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (inspection.info, inspection.explain, parity.parity, warmup.warmup, tuning.tune, tuning.bench):
    app.command()(_command)
_compare = typer.Typer(help="Check a port of an operator from its memory dumps.", no_args_is_help=True)
_compare.command()(compare.rope)
app.add_typer(_compare, name="compare")


def main() -> None:
    try:
        status = _run()
    except BrokenPipeError:
        status = CLOSED_PIPE
    except (OpregError, OSError) as error:
        status = _fail(str(error))
    except Exception as error:  # Python would exit with the status of a mismatch
        if sys.flags.dev_mode:
            traceback.print_exc()
        status = _fail(f"unexpected {type(error).__name__}: {error}; set PYTHONDEVMODE=1 to see where")
    _drop_unwritable_output()
    sys.exit(status)


def _run() -> int:
    if any(len(argument) > LONGEST_ARGUMENT for argument in sys.argv[1:]):
        raise InvalidInputError(f"an argument may have at most {LONGEST_ARGUMENT} characters")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may hold any bytes
    status = 0
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell(f"warning: {message}")
            app(prog_name="opreg")
    except SystemExit as end:
        status = _status_of(end)
    print(end="", flush=True)  # an error in writing must be met here, not while Python shuts down
    return status


def _status_of(end: SystemExit) -> int:
    """typer and rich exit with 1 for reasons of their own. Only a command's `typer.Exit` can mean a mismatch."""
    if isinstance(end.__context__, BrokenPipeError):
        return CLOSED_PIPE
    if isinstance(end.code, int) and (end.code != MISMATCH or isinstance(end.__context__, typer.Exit)):
        return end.code
    return _fail(f"stopped early by sys.exit({quoted(end.code)})")


def _fail(message: str) -> int:
    _tell(f"error: {message}")
    return FAILURE


def _tell(message: str) -> None:
    with suppress(OSError):
        print(shortened(message), file=sys.stderr)


def _drop_unwritable_output() -> None:
    """Python flushes both streams again as it shuts down, and would change the status if that failed."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
