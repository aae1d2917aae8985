"""Arguments that several commands take, and what they stand for."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import loopwright as lw
from loopwright.errors import InputError, suggest
from loopwright.options import as_tolerance

if TYPE_CHECKING:
    import numpy as np

    from loopwright.compute_dag import ComputeDAG
    from loopwright.records import Records, Store
    from loopwright.vm.model import Model

What = Annotated[
    str,
    typer.Argument(
        metavar="WHAT",
        help="A model's file, a DAG's .json file, a workload key, or an operator: matmul, "
        "batch_matmul, dense, conv2d, depthwise_conv2d, softmax, layer_norm or attention.",
    ),
]
Parameters = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="NAME=VALUE",
        help="An operator's sizes, such as m=1024. A name, as in m=rows, is a run-time dimension.",
    ),
]
RecordsAt = Annotated[
    str | None,
    typer.Option(
        "--records",
        metavar="WHERE",
        help="A file, a database's or service's URL, or 'none'. "
        "Default: LOOPWRIGHT_RECORDS, else a file in your data folder.",
    ),
]
DimSizes = Annotated[
    list[str] | None,
    typer.Option(
        "--dim", metavar="NAME=SIZE,...", help="The sizes of a dimension that matter. Repeatable."
    ),
]
SampleFiles = Annotated[
    list[Path] | None,
    typer.Option("--inputs", metavar="FILE.npz", help="Sample inputs, by name. Repeatable."),
]
Tolerance = Annotated[
    float | None,
    typer.Option(
        "--tolerance",
        metavar="ERROR",
        help="The relative error, such as 2e-3, that may be traded for speed. "
        "`tune` makes a plan for it from two or more --inputs.",
    ),
]
TargetName = Annotated[
    str | None,
    typer.Option("--target", metavar="NAME", help="Such as cpu:x86-64-v3. Default: this machine."),
]
Threads = Annotated[
    int | None,
    typer.Option("--threads", metavar="N", help="Default: LOOPWRIGHT_THREADS, else all cores."),
]
Winograd = Annotated[
    bool, typer.Option("--winograd/--no-winograd", help="Whether convolutions may use Winograd.")
]
Carry = Annotated[
    list[str] | None,
    typer.Option(
        "--carry",
        metavar="[INPUT=OUTPUT]",
        help="Carry state from call to call. Alone, it pairs past and present by the usual names. "
        "Repeatable.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def records_from(text: str | None) -> Records:
    return False if text == "none" else text


def listed(items: list[str] | None) -> list[str]:
    """The values of an option that may be repeated, or hold several with commas between."""
    return [name.strip() for item in items or () for name in item.split(",")]


def assignments(items: list[str] | None, example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items or ():
        name, _, value = (part.strip() for part in item.rpartition("="))
        if not name or not value:
            raise InputError(f"expected NAME=VALUE, such as {example}, not {item!r}")
        if name in found:
            raise InputError(f"{name} is given twice; the form is {example}")
        found[name] = value
    return found


def with_bare_carry_marked(arguments: Sequence[str]) -> list[str]:
    """Typer has no option whose value may be left out, so `--carry` alone gets an empty one."""
    return [
        "--carry=" if item == "--carry" and not _is_pair(following) else item
        for item, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def _is_pair(text: str) -> bool:
    return "=" in text and not text.startswith("-") and not Path(text).exists()


def carry_from(items: list[str] | None) -> bool | dict[str, str]:
    if items and any(items) and not all(items):
        raise InputError("give --carry alone for the usual names, or else name every pair")
    return bool(items) and (assignments([*filter(None, items or ())], "--carry h=next_h") or True)


def _is_whole(text: str) -> bool:
    return re.fullmatch(r"\s*[0-9]{1,19}\s*", text) is not None


def dims_from(items: list[str] | None) -> dict[str, list[int]] | None:
    dims = {}
    for name, text in assignments(items, "--dim length=16,128").items():
        if not all(map(_is_whole, text.split(","))):
            raise InputError(f"--dim {name} takes whole numbers with commas between, not {text!r}")
        dims[name] = [int(size) for size in text.split(",")]
    return dims or None


def subject_from(what: str, parameters: list[str] | None, records: Records) -> Path | ComputeDAG:
    """A model's path, or else the DAG that the arguments name."""
    from loopwright.compute_dag import ComputeDAG
    from loopwright.records import open_records
    from loopwright.tools.workloads import WORKLOADS, named_workload

    path = Path(what)
    if what in WORKLOADS and (parameters or not path.is_file()):
        given = assignments(parameters, "m=1024").items()
        return named_workload(what, {n: int(v) if _is_whole(v) else v for n, v in given})
    if parameters and path.exists():
        raise InputError(
            f"unexpected argument {parameters[0]!r}; a size is given as --dim NAME=SIZE"
        )
    if path.suffix.lower() == ".json":
        try:
            return ComputeDAG.from_json(path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except InputError as error:
            raise type(error)(f"{path}: {error}") from None
    if path.exists() or not re.fullmatch(r"[\w-]+", what):
        return path
    if not re.fullmatch(r"[0-9a-f]{6,}", what):
        raise InputError(f"there is no file or operator named {what!r}; {suggest(what, WORKLOADS)}")
    with open_records(records) as store:
        if (dag := store.workload(full_key(store, what))) is None:
            raise InputError(f"{store.location} has no workload with the key {what}")
        return dag


def full_key(store: Store, prefix: str) -> str:
    """The one workload key that starts so, as tables show only the start; else `prefix` itself."""
    if store.workload(prefix) is not None:
        return prefix
    found = [key for key in store.workload_keys(after=prefix, limit=2) if key.startswith(prefix)]
    if len(found) > 1:
        raise InputError(
            f"several workload keys start with {prefix}, such as {' and '.join(found)}"
        )
    return found[0] if found else prefix


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    import zipfile

    import numpy as np

    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError(f"{path} is not an .npz file; numpy.savez(file, name=x) makes one")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return dict(archive)
    except (InputError, MemoryError):
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # damage reaches the unpackers and NumPy's parser, with many kinds
        raise InputError(f"cannot read the arrays in {path}: {error}") from None


def is_executable(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(4).endswith(b"LWX"):
            return True
    return path.suffix.lower() == ".lwx"


def model_from(path: Path, records: Records, threads: int | None, **settings: Any) -> Model:
    """Load an executable, or else compile an ONNX file; `settings` are those of `lw.compile`."""
    if not is_executable(path):
        model: Model = lw.compile(path, records=records, threads=threads, **settings)
    elif records is not None or settings.get("target"):
        raise InputError(f"{path} is compiled already, so --records and --target do not apply")
    else:
        model = lw.load(path, threads=threads, memory_limit=settings.get("memory_limit"))
        asked = as_tolerance(settings.get("tolerance"))
        if asked is not None and (plan := model.plan) and plan.tolerance > asked:
            raise InputError(f"{path} was compiled with a larger tolerance, {plan.tolerance:g}")
        if asked and not model.plan:
            raise InputError(f"{path} was compiled without --tolerance; compile it again with that")
        if settings.get("carry") and "carry" not in model.program.attributes:
            raise InputError(f"{path} was compiled without --carry; compile it again with that")
    return model


def refuse_overwriting(output: Path, *sources: Path) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in sources):
        raise InputError(f"the output would overwrite {output}, which is read; name another file")
