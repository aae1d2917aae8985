"""The command line. A command imports what it needs when it runs, so that --help is quick."""

import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated

import typer

from loopwright import __version__
from loopwright.cli import benchmarking, compiling, explaining, machines, records, tuning
from loopwright.cli.output import Exit, emit_json
from loopwright.errors import InputError, LoopwrightError, ResourceError, UnsupportedError

app = typer.Typer(
    name="loopwright",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(tuning.tune, compiling.compile, compiling.run, benchmarking.bench, explaining.explain),
    *(machines.target, machines.serve, machines.worker),
):
    app.command()(command)
app.add_typer(records.app, name="records")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"loopwright {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Tune, compile, run and explain tensor programs."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command; returns its exit status."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    try:
        try:
            app(given, prog_name="loopwright")
        finally:
            sys.stdout.flush()
    except SystemExit as done:
        return int(done.code or 0)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.FAILED
    except LoopwrightError as error:
        print(f"error: {error}", file=sys.stderr)
        if "--json" in given:
            emit_json({"error": type(error).__name__, "message": str(error)})
        return _status_of(error)
    except Exception:
        traceback.print_exc()
        print("This is a bug in Loopwright. Please report it with the text above.", file=sys.stderr)
        return Exit.BUG
    return Exit.OK


def _status_of(error: LoopwrightError) -> Exit:
    kinds = {
        InputError: Exit.BAD_INPUT,
        UnsupportedError: Exit.UNSUPPORTED,
        ResourceError: Exit.NO_RESOURCE,
    }
    return next((status for kind, status in kinds.items() if isinstance(error, kind)), Exit.FAILED)
