"""`python -m loopwright.onnxruntime script.py ARGS`: run a program with `install()` done."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path

from loopwright.onnxruntime import install, tuning


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m loopwright.onnxruntime",
        description="Run a Python program whose onnxruntime sessions are Loopwright's.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--tune",
        type=float,
        metavar="SECONDS",
        help="when the program ends, tune its models on the inputs that it sent",
    )
    parser.add_argument("-m", action="store_true", help="the program is a module, not a file")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("name the program to run")
    if not arguments.m and not Path(arguments.command[0]).exists():
        parser.error(f"there is no file {arguments.command[0]}")
    if arguments.tune is not None and not 0 < arguments.tune < float("inf"):
        parser.error("--tune takes a number of seconds above 0")
    install()
    if arguments.tune is None:
        _run(arguments.command, arguments.m)
        return
    with tuning(arguments.tune) as results:
        try:
            _run(arguments.command, arguments.m)
        except SystemExit as ending:
            if ending.code:
                raise
    for result in results:
        print(result, file=sys.stderr)


def _run(command: list[str], is_module: bool) -> None:
    """With the arguments and the module path that Python itself would give the program."""
    sys.argv[:] = command
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(command[0]).resolve().parent)
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main()
