"""The command line. A command imports what it needs when it runs, so that --help is quick."""

import errno
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from loopwright import __version__
from loopwright.cli import benchmarking, compiling, explaining, machines, records, tuning
from loopwright.cli.options import with_bare_carry_marked
from loopwright.cli.output import Exit, emit_json, remark
from loopwright.errors import InputError, LoopwrightError, ResourceError, UnsupportedError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_STATUSES = {
    InputError: Exit.BAD_INPUT,
    UnsupportedError: Exit.UNSUPPORTED,
    ResourceError: Exit.NO_RESOURCE,
}

app = typer.Typer(
    name="loopwright",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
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
            return _run(given)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        _drop_unwritable_output()
        return Exit.FAILED
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            _drop_unwritable_output()
            remark(f"error: cannot write {error.filename or 'the output'}: {error.strerror}")
            return Exit.NO_RESOURCE
        traceback.print_exc()
        remark("This is a bug in Loopwright. Please report it with the text above.")
        return Exit.BUG


def _run(given: list[str]) -> int:
    as_json = "--json" in given
    try:
        return int(_dispatch(given, as_json) or Exit.OK)
    except SystemExit as done:
        return int(done.code or Exit.OK)
    except typer.TyperException as error:
        return _fail(InputError(error.format_message()), as_json)
    except MemoryError as error:
        return _fail(ResourceError(f"out of memory: {error}".removesuffix(": ")), as_json)
    except LoopwrightError as error:
        return _fail(error, as_json)


def _dispatch(given: list[str], as_json: bool) -> Any:
    """Goes straight to the command. To parse the options of a group on the way, Typer would import
    pydantic, which doubles the time that a command's --help takes."""
    command: Any = typer.main.get_command(app)
    depth = 0
    while depth < len(given) and given[depth] in getattr(command, "commands", ()):
        command, depth = command.commands[given[depth]], depth + 1
    return command.main(
        with_bare_carry_marked(given[depth:]),
        prog_name=" ".join(["loopwright", *given[:depth]]),
        help_option_names=["-h", "--help"],
        standalone_mode=not as_json,  # or Typer would report mistakes itself, and not as JSON
    )


def _fail(error: LoopwrightError, as_json: bool) -> Exit:
    remark(f"error: {error}")
    if as_json:
        emit_json({"error": type(error).__name__, "message": str(error)})
    return next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), Exit.FAILED)


def _drop_unwritable_output() -> None:
    """Or else Python would try it again as it exits, and change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
