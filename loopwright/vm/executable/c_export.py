"""A model for C programs: an object file, its weights and a header."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from loopwright.errors import InputError, UnsupportedError
from loopwright.lowering import abi
from loopwright.lowering.llvm import codegen
from loopwright.lowering.llvm.text import ModuleText
from loopwright.runtime import pool
from loopwright.system.files import as_path, replacing, write_for_mapping
from loopwright.target.backend import backend_of
from loopwright.target.host import MAX_THREADS
from loopwright.vm.carry import CarriedTensor, Carry, Source
from loopwright.vm.executable.file import Sections
from loopwright.vm.interface import STRING
from loopwright.vm.model import Model
from loopwright.vm.native import layout as at
from loopwright.vm.native.translate import program_text, support_text
from loopwright.vm.program import Port, Program, TensorSpec

_EXPORTED = (*at.ENTRY_POINTS, "lw_release", pool.PARALLEL_FOR, pool.RESET)
# The features that both GCC and Clang can ask about, and that imply the others.
_TESTABLE_FEATURES = {"sse4.2", "avx", "avx2", "fma", "bmi2", "avx512f", "avx512bw", "avx512dq"}
_TESTABLE_FEATURES |= {"avx512vl", "avx512vnni", "avx512bf16", "avxvnni"}
_BLOCK_BYTES = 1 << 20


def export_c(model: Model, path: str | os.PathLike[str]) -> list[Path]:
    """Write `path` with the endings .o, .h and .weights. Its name begins every C identifier."""
    stem = as_path(path)
    stem = stem.with_suffix("") if stem.suffix in (".o", ".h", ".c", ".weights") else stem
    program = model.program
    _require_exportable(model, stem)
    name = re.sub(r"^(?=\d)", "model_", re.sub(r"\W", "_", stem.name, flags=re.ASCII))
    sections = Sections(abi.ALIGNMENT)
    offsets = [sections.store(array.reshape(-1).view(np.uint8)) for array in program.constants]
    digest = hashlib.sha256(repr(offsets).encode())
    for chunk in sections.chunks:
        digest.update(chunk)
    stamp = digest.hexdigest()  # it opens the weights, and the header accepts no others
    contents: dict[str, Iterable[Any]] = {
        ".o": [codegen.object_code(_linked_text(program, name), program.target)],
        ".h": [_header(program, name, offsets, sections, stamp).encode()],
        ".weights": [stamp.encode(), *sections.chunks],
    }
    paths = [stem.with_name(stem.name + ending) for ending in contents]
    with ExitStack() as stack:  # none appears until all three are written
        for destination, chunks in zip(paths, contents.values(), strict=True):
            write_for_mapping(stack.enter_context(replacing(destination)), chunks)
    return paths


def _require_exportable(model: Model, stem: Path) -> None:
    program = model.program
    if not stem.name:
        raise InputError(f"the C export needs a name for its files, not {str(stem)!r}")
    if not backend_of(program.target).is_host:
        raise UnsupportedError(f"the C export is for CPU targets, not {program.target}")
    if len(model.targets) > 1:
        raise UnsupportedError("an object file holds code for one target; export each by itself")
    for port in (*model.inputs, *model.outputs):
        if port.dtype == STRING:
            raise UnsupportedError(f"the C export takes and returns only numbers, not {port!r}")
        if not isinstance(port.spec, TensorSpec):
            raise UnsupportedError(f"the C export takes and returns only tensors, not {port!r}")
    if any(kernel.llvm is None for kernel in program.kernels):
        raise UnsupportedError(
            "a saved executable cannot be exported to C; export the model that lw.compile returns"
        )


def _linked_text(program: Program, name: str) -> str:
    """One module whose only public symbols carry the name, so that two models can be linked."""
    threads = ModuleText(program.target)
    pool.emit_pool(threads)
    texts = [support_text(program.target), threads.render()]
    kernels = {kernel.native.symbol: kernel.llvm for kernel in program.kernels}
    texts += [make() for make in kernels.values() if make]
    codegen.initialize()
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(program_text(program), context) as module,
    ):
        for text in texts:
            module.link_in(llvm.parse_assembly(text, context))
        for function in module.functions:
            if function.name in _EXPORTED:
                function.name = f"{name}_{function.name}"
            elif not function.is_declaration:
                function.linkage = "internal"
        return str(module)


def _checksum(sections: Sections) -> int:
    """What the header computes over the 64-bit words that follow the stamp."""
    total = place = 0
    for data, padding in zip(sections.chunks[::2], sections.chunks[1::2], strict=True):
        for begin in range(0, len(data), _BLOCK_BYTES):
            block = bytes(data[begin : begin + _BLOCK_BYTES])
            words = np.frombuffer(block if len(block) == _BLOCK_BYTES else block + padding, "<u8")
            weights = 2 * np.arange(place, place + words.size, dtype=np.uint64) + 1
            total += int(((words ^ (words >> 29)) * weights).sum())
            place += words.size
    return total % 2**64


def _header(
    program: Program, name: str, offsets: Sequence[int], sections: Sections, stamp: str
) -> str:
    specs = [p.spec for p in (*program.inputs, *program.outputs) if isinstance(p.spec, TensorSpec)]
    max_rank = max([1, *(len(spec.shape) for spec in specs)])

    def row(port: Port) -> str:
        shape = port.shape or ()
        sizes = ", ".join(str(e) if isinstance(e, int) else "-1" for e in shape) or "0"
        return f"    {{{_c_string(port.name)}, {len(shape)}, {{{sizes}}}}},\n"

    def listing(kind: str, ports: Sequence[Port]) -> str:
        # Escaping keeps a name from ending the comment.
        return "".join(
            f" *   {kind}[{i}]  {_c_string(repr(p))[1:-1]}\n" for i, p in enumerate(ports)
        )

    tested = [f for f in program.needs(program.target).features if f in _TESTABLE_FEATURES]
    numbers = {
        key: value
        for module in (abi, at)
        for key, value in vars(module).items()
        if key.isupper() and isinstance(value, int)
    }
    shown = Carry.of(program) or program
    values: dict[str, Any] = dict(
        numbers,
        name=name,
        NAME=name.upper(),
        target=program.target.full_name,
        signature=listing("inputs", shown.inputs) + listing("outputs", shown.outputs),
        input_count=len(shown.inputs),
        output_count=len(shown.outputs),
        call_inputs=len(program.inputs),
        call_outputs=len(program.outputs),
        max_rank=max_rank,
        max_threads=MAX_THREADS,
        ports="".join(map(row, (*program.inputs, *program.outputs))),
        weights_bytes=sections.end,
        checksum=_checksum(sections),
        stamp=stamp,
        constant_count=len(offsets),
        offsets="".join(f"{offset}, " for offset in offsets),
        has_features=" && ".join(f'__builtin_cpu_supports("{f}")' for f in tested) or "1",
    )
    plain = {"call": f"{name}_run", "shut": f"{name}_close", "stream": "", "stream_fields": ""}
    ending = _stream_parts(shown, name, values) if isinstance(shown, Carry) else plain
    return _filled("export_template.h", values | ending)


def _stream_parts(carry: Carry, name: str, values: Mapping[str, Any]) -> dict[str, str]:
    """With carried state, `run` and `close` are a stream's, and call the plain model's."""

    def source(size: Source | None) -> str:
        pair = (-1, -1) if size is None else (-1, size) if isinstance(size, int) else size
        return f"{{{pair[0]}, {pair[1]}}}, "

    def row(tensor: CarriedTensor) -> str:
        group = -1 if tensor.group is None else tensor.group
        growing = tensor.axes.index(None) if tensor.axes.count(None) == 1 else -1
        axes = "".join(map(source, tensor.axes)) or source(0)
        return f"    {{{np.dtype(tensor.dtype).itemsize}, {group}, {growing}, {{{axes}}}}},\n"

    tensors, groups = len(carry.tensors), len(carry.counts)
    own = {
        "carried_rows": "".join(map(row, carry.tensors)),
        "counts": "".join(map(source, carry.counts)),
        "carried_count": tensors,
        "group_count": groups,
    }
    return {
        "call": f"{name}_lw_call",
        "shut": f"{name}_lw_shut",
        "stream": "\n" + _filled("stream_template.h", {**values, **own}),
        "stream_fields": f"    {name}_tensor state[{tensors}];\n"
        f"    const void *replaced[{tensors}];\n"
        f"    int64_t lengths[{groups} + 1], runs;\n",
    }


def _filled(template: str, values: Mapping[str, Any]) -> str:
    return Template(files(__package__).joinpath(template).read_text("utf-8")).substitute(values)


def _c_string(text: str) -> str:
    plain = re.compile(r"[\w .,:+()\[\]-]", re.ASCII)
    data = text.encode(errors="replace")
    escaped = "".join(chr(b) if plain.match(chr(b)) else f"\\{b:03o}" for b in data)
    return f'"{escaped}"'
