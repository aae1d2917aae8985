"""A compiled ComputeDAG that is called with arrays."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from loopwright import lowering
from loopwright.compute_dag import ComputeDAG, Dim, Tensor
from loopwright.compute_dag.evaluate import size_of
from loopwright.errors import InputError, ShapeError, UnsupportedError, suggest
from loopwright.lowering import ir
from loopwright.lowering.native import NativeFunction, compile_function
from loopwright.runtime import buffers
from loopwright.runtime.arrays import as_array
from loopwright.runtime.function import LoadedFunction
from loopwright.runtime.library import why_unrunnable
from loopwright.target import Target, host_target
from loopwright.target.backend import backend_of

if TYPE_CHECKING:
    from loopwright.loop_state import Schedule
    from loopwright.loop_state.choice import Choice

_LEVELS = ("loops", "llvm", "asm")
_KEPT_PLANS = 256


class _Plan(NamedTuple):
    sizes: tuple[int, ...]
    output_shapes: tuple[tuple[int, ...], ...]


class Kernel:
    """What `lw.build` returns. Several threads may call it at once."""

    def __init__(
        self,
        dag: ComputeDAG,
        choice: Choice,
        target: Target,
        threads: int,
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        self.dag, self.choice, self.target, self.threads = dag, choice, target, threads
        given = constant_arrays(dag, constants)
        with lowering.refusing_depth(dag):
            self._lowered = lowered = backend_of(target).lower(choice)
            self._dims = self._compile()
        self._constant_shapes = {tensor: array.shape for tensor, array in given.items()}
        self._parameters = [
            (place, tensor.dtype, f"input {dag.names[tensor]}")
            for place, tensor in enumerate(dag.inputs)
            if not tensor.constant
        ]
        # Copies, so that what the caller does to its arrays later changes nothing here.
        self._fixed: list[np.ndarray | None] = [
            buffers.aligned_copy(given[tensor])
            if tensor.constant and place not in lowered.unused
            else None
            for place, tensor in enumerate(dag.inputs)
        ]
        self._fixed += prepare_constants(lowered, list(given.values()))
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def _compile(self) -> tuple[Dim, ...]:
        """Compiles the kernel, and returns the dimensions whose sizes its code takes."""
        native = compile_function(self._lowered.main, self.target)
        runs = not why_unrunnable(self.target)
        self._function = LoadedFunction(native, self.threads) if runs else None
        return native.dims

    @property
    def schedule(self) -> Schedule:
        """The schedule; or of several that the sizes select among (see `choice`), the last."""
        return self.choice.variants[-1].schedule

    @property
    def source(self) -> str:
        """Where the schedule came from: "tuned", "borrowed", "default" or "given"."""
        return self.choice.source

    def __call__(self, *inputs: Any, dims: Mapping[str, int] | None = None) -> Any:
        """Takes the placeholders that are not constant, in order, and returns an array or a tuple.

        `dims` gives the sizes that no input's shape determines.
        """
        if self._function is None:
            self._require_runnable()
        assert self._function is not None
        if len(inputs) != len(self._parameters):
            raise InputError(self._wrong_count(len(inputs)))
        arrays = self._fixed.copy()
        shapes = []
        for value, (place, dtype, what) in zip(inputs, self._parameters, strict=True):
            arrays[place] = array = as_array(value, dtype, what)
            shapes.append(array.shape)
        key = (tuple(shapes), () if dims is None else given_sizes(self.dag, dims))
        plan = self._plans.get(key) or self._plan(key)
        pairs = zip(plan.output_shapes, self.dag.outputs, strict=True)
        outputs = [buffers.empty(shape, tensor.dtype) for shape, tensor in pairs]
        self._function([*arrays, *outputs], plan.sizes)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _require_runnable(self) -> None:
        if reason := backend_of(self.target).why_unrunnable():
            raise UnsupportedError(f"{reason}. Build for this machine by leaving out target=.")

    def _wrong_count(self, count: int) -> str:
        wanted = ", ".join(repr(t) for t in self.dag.inputs if not t.constant)
        return f"the kernel takes ({wanted}), but got {count} arguments"

    def _plan(self, key: tuple[Any, ...]) -> _Plan:
        shapes, given = key
        tensors = [tensor for tensor in self.dag.inputs if not tensor.constant]
        actual = self._constant_shapes | dict(zip(tensors, shapes, strict=True))
        sizes = self.dag.bind_sizes(actual, dict(given))
        if len(self._plans) >= _KEPT_PLANS:
            self._plans.clear()
        plan = self._plans[key] = _Plan(
            tuple(sizes[dim.name] for dim in self._dims),
            tuple(tuple(size_of(e, sizes) for e in tensor.shape) for tensor in self.dag.outputs),
        )
        return plan

    def text(self, level: str = "loops") -> str:
        """The kernel as "loops", "llvm" or "asm"."""
        return code_text(self._lowered.main, self.target, level)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a kernel cannot be pickled or copied; send its DAG and schedule, and build it there"
        )

    def __repr__(self) -> str:
        return f"<Kernel of {self.dag!r} for {self.target}, {self.source} schedule>"


def code_text(function: ir.Function, target: Target, level: str) -> str:
    """A lowered function as "loops", "llvm" or "asm", which for a GPU is PTX."""
    if level not in _LEVELS:
        raise InputError(f"unknown level {level!r}; {suggest(level, _LEVELS)}")
    if level == "loops":
        return str(function)
    backend = backend_of(target)
    return backend.llvm_text(function) if level == "llvm" else backend.assembly(function)


def prepare_constants(
    lowered: lowering.Lowered, constants: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """The arrays of `lowered.prepared`, from those of the DAG's constant inputs, in order."""
    if lowered.prepare is None:
        return []
    layouts = [
        (buffer.dtype, [size_of(e, {}) for e in buffer.shape]) for buffer in lowered.prepared
    ]
    return run_preparation(_load(_compile_for_host(lowered.prepare)), constants, layouts)


def run_preparation(
    prepare: LoadedFunction,
    constants: Sequence[np.ndarray],
    layouts: Sequence[tuple[str, Sequence[int]]],
) -> list[np.ndarray]:
    """`prepare_constants` for code that is loaded already; a layout is a dtype and a shape."""
    prepared = [buffers.empty(shape, dtype) for dtype, shape in layouts]
    for array in prepared:
        array.fill(0)  # padding is stored too, and equal models must give equal files
    sources = [np.require(array, requirements=["C", "A"]) for array in constants]
    prepare([*sources, *prepared])
    return prepared


@lru_cache(maxsize=32)  # the layers of a model share a kernel, each with weights of its own
def _compile_for_host(function: ir.Function) -> NativeFunction:
    return compile_function(function, host_target(), "prepare")


@lru_cache(maxsize=32)
def _load(prepare: NativeFunction) -> LoadedFunction:
    return LoadedFunction(prepare, threads=1)


def constant_arrays(dag: ComputeDAG, given: Mapping[str, Any] | None) -> dict[Tensor, np.ndarray]:
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise InputError(f"constants= takes a dict from name to array, not {type(given).__name__}")
    tensors = {dag.names[tensor]: tensor for tensor in dag.inputs if tensor.constant}
    for name in given:
        if name in tensors:
            continue
        if any(dag.names[tensor] == name for tensor in dag.inputs):
            raise InputError(f"{name} is not constant; declare its placeholder with constant=True")
        raise InputError(f"the DAG has no constant named {name!r}; {suggest(name, tensors)}")
    arrays = {}
    for name, tensor in tensors.items():
        if name not in given:
            raise InputError(f"{tensor!r} is constant: pass constants={{{name!r}: array}}")
        arrays[tensor] = array = as_array(given[name], tensor.dtype, f"constant {name}")
        pairs = zip(tensor.shape, array.shape, strict=True)
        if array.ndim != tensor.ndim or any(isinstance(e, int) and e != n for e, n in pairs):
            raise ShapeError(f"constant {tensor!r} got an array of shape {array.shape}")
    return arrays


def given_sizes(dag: ComputeDAG, dims: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    if not isinstance(dims, Mapping):
        raise InputError(f"dims= takes a dict from name to size, not {type(dims).__name__}")
    known = [dim.name for dim in dag.dims]
    for name, size in dims.items():
        if name not in known:
            raise InputError(f"the DAG has no dimension {name!r}; {suggest(name, known)}")
        if not isinstance(size, int | np.integer) or not 0 <= size < 2**62:
            raise InputError(f"dimension {name} needs a whole number, 0 or more, not {size!r}")
    return tuple((name, operator.index(size)) for name, size in dims.items())
