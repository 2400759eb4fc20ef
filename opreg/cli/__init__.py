"""The `opreg` command. Exit status: 0 for success, 1 for a mismatch, 2 for bad input."""

import sys
import warnings

import typer

from opreg.cli import compare, inspection, parity, tuning
from opreg.core.errors import OpregError

app = typer.Typer(
    help="See, check and tune the backends of opreg's operators.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (inspection.info, inspection.explain, parity.parity, tuning.warmup, tuning.tune, tuning.bench):
    app.command()(_command)
_compare = typer.Typer(help="Check a port of an operator from its memory dumps.", no_args_is_help=True)
_compare.command()(compare.rope)
app.add_typer(_compare, name="compare")


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            app(prog_name="opreg")
    except OpregError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
