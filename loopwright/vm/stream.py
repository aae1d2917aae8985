"""One conversation with a model that carries state."""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from loopwright.errors import InputError, ResourceError, ShapeError, suggest
from loopwright.runtime.arrays import as_array
from loopwright.system.forking import Lock
from loopwright.vm.boundary import checked_inputs, checked_ports, in_order, output_places
from loopwright.vm.carry import CarriedTensor, Carry, size_of
from loopwright.vm.program import Program

Feeds: TypeAlias = Mapping[str, Any] | Sequence[Any]

_FIRST_CAPACITY = 256  # positions


class _State:
    """A call that succeeds replaces this object. One that fails has at most written to the spare
    capacity of the caches, so the stream is as it was."""

    def __init__(self, arrays: list[Any], lengths: Sequence[int], calls: int) -> None:
        self.arrays = arrays  # for each carried tensor; None until a call has given it a shape
        self.lengths = lengths  # for each group of caches
        self.calls = calls


class Stream:
    """Owns the carried tensors, and shares its model's code and weights.

    Different streams run at the same time. The calls of one stream take turns.
    """

    def __init__(
        self,
        program: Program,
        carry: Carry,
        execute: Callable[[list[Any]], list[Any]],
        memory_limit: int | None = None,
        initial: Mapping[str, Any] | None = None,
    ) -> None:
        """`execute` runs the program on a value for each of its inputs."""
        self._program, self._carry, self._execute = program, carry, execute
        self._memory_limit, self._lock = memory_limit, Lock()
        self._replaced = [place for place, t in enumerate(carry.tensors) if t.group is None]
        self._initial = self._checked_initial({} if initial is None else initial)
        self.reset()

    def run(self, feeds: Feeds = (), outputs: Sequence[str] | None = None) -> list[Any]:
        """As `Model.run`, going on from the state that the last call left."""
        carry = self._carry
        places = None if outputs is None else output_places(carry.outputs, outputs)
        with self._lock:
            state, lengths, arguments = self._next_call(feeds)
            try:
                results = self._execute(arguments)
            except ShapeError as error:
                raise ShapeError(f"{error} (the stream is still of length {self.length})") from None
            arrays, given = list(state.arrays), len(carry.outputs)
            for place, array in zip(self._replaced, results[given:], strict=True):
                arrays[place] = array
            if self._replaced:
                self._require_room(sum(array.nbytes for array in arrays))
            self._state = _State(arrays, lengths, state.calls + 1)
        return results[:given] if places is None else [results[place] for place in places]

    def _next_call(self, feeds: Feeds) -> tuple[_State, list[int], list[Any]]:
        """The state with room for a call, the caches' lengths after it, and the call's inputs."""
        carry = self._carry
        values = checked_ports(self._program, carry.inputs, in_order(carry.inputs, feeds))
        state = self._state if self._state.calls else self._started(values)
        lengths = [n + size_of(s, values) for n, s in zip(state.lengths, carry.counts, strict=True)]
        if not state.calls or any(map(int.__gt__, lengths, self._capacities)):
            self._reserve(state, lengths)
        markers = [np.empty((length, 0), np.uint8) for length in state.lengths]
        return state, lengths, [*values, *state.arrays, *markers]

    @property
    def length(self) -> int:
        """The positions that the stream holds. If nothing grows, the number of calls so far."""
        with self._lock:
            return max(self._growing_lengths(), default=self._state.calls)

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of each carried tensor that has a shape yet, as `model.stream` takes them."""
        with self._lock:
            pairs = zip(self._carry.tensors, self._filled(self._state), strict=True)
            return {tensor.name: np.array(array) for tensor, array in pairs if array is not None}

    def reset(self) -> None:
        """Go back to the start, and free the memory of the state."""
        with self._lock:
            self._state, self._capacities = self._initial, [0] * len(self._carry.counts)

    def truncate(self, length: int) -> None:
        """Keep only the first `length` positions, as if the later ones had never been run."""
        with self._lock:
            state, held, tensors = self._state, self.length, self._carry.tensors
            is_whole = isinstance(length, int | np.integer) and not isinstance(length, bool)
            if not is_whole or not 0 <= length <= held:
                raise InputError(f"a stream of length {held} cannot be truncated to {length!r}")
            if length == held:
                return
            if length == 0 and not self._starts_long():
                self.reset()
                return
            if fixed := [t.name for t in tensors if t.axes.count(None) != 1]:
                raise InputError(
                    f"{fixed[0]!r} has no axis of positions, so its earlier values are gone; "
                    "keep a copy() of the stream at each point that you may want to go back to"
                )
            if len(set(self._growing_lengths())) > 1:
                raise InputError("the carried tensors differ in length, so none can be truncated")
            arrays = list(state.arrays)
            for place in self._replaced:
                arrays[place] = np.array(_front(tensors[place], arrays[place], int(length)))
            self._state = _State(arrays, [int(length)] * len(state.lengths), state.calls)

    def copy(self) -> Stream:
        """A stream that goes on from the same point by itself."""
        with self._lock:
            twin = Stream(self._program, self._carry, self._execute, self._memory_limit)
            state = _State(self._filled(self._state), self._state.lengths, self._state.calls)
            if state.calls:
                twin._reserve(state, state.lengths)
            twin._initial, twin._state = self._initial, state
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Stream:
        return self.copy()

    def __repr__(self) -> str:
        return f"<Stream of length {self.length}, carrying {len(self._carry.tensors)} tensors>"

    def _checked_initial(self, initial: Mapping[str, Any]) -> _State:
        """Its arrays are never written to."""
        tensors = {tensor.name: tensor for tensor in self._carry.tensors}
        if not isinstance(initial, Mapping):
            raise InputError(
                f"a stream starts from a dict such as {{{next(iter(tensors))!r}: ...}}"
            )
        arrays: dict[str, Any] = dict.fromkeys(tensors)
        lengths: dict[int, tuple[str, int]] = {}
        for name, value in initial.items():
            if name not in tensors:
                raise InputError(f"the model carries no input {name!r}; {suggest(name, tensors)}")
            tensor = tensors[name]
            arrays[name] = array = np.array(as_array(value, tensor.dtype, f"initial {name!r}"))
            if array.ndim != len(tensor.axes) or any(
                isinstance(size, int) and size != got
                for size, got in zip(tensor.axes, array.shape, strict=True)
            ):
                shown = ", ".join(str(e) if isinstance(e, int) else "?" for e in tensor.axes)
                raise ShapeError(f"initial {name!r} must have shape ({shown}), not {array.shape}")
        for name, tensor in tensors.items():
            if tensor.group is not None:
                length = _length_of(tensor, arrays[name])
                first, wanted = lengths.setdefault(tensor.group, (name, length))
                if length != wanted:
                    raise ShapeError(
                        f"initial {name!r} has {length} positions, but {first!r} has {wanted}"
                    )
        return _State(list(arrays.values()), [lengths[g][1] for g in sorted(lengths)], 0)

    def _started(self, values: Sequence[Any]) -> _State:
        """The state before the first call, whose inputs give the sizes that are still open."""
        arrays = self._filled(self._state)
        for place, tensor in enumerate(self._carry.tensors):
            if arrays[place] is None:
                shape = tensor.first_shape(values)
                self._require_room(math.prod(shape) * np.dtype(tensor.dtype).itemsize)
                arrays[place] = _zeros(shape, tensor.dtype)
        return _State(arrays, self._state.lengths, 0)

    def _reserve(self, state: _State, lengths: Sequence[int]) -> None:
        """Moves caches to memory with room for these lengths, one by one for a low peak."""
        tensors, arrays = self._carry.tensors, state.arrays
        fixed = sum(arrays[place].nbytes for place in self._replaced)
        per_position = [0] * len(lengths)
        for tensor, array in zip(tensors, arrays, strict=True):
            if tensor.group is not None:
                per_position[tensor.group] += math.prod(_shape(tensor, array, 1)) * array.itemsize
        needed = fixed + sum(map(int.__mul__, lengths, per_position))
        self._require_room(needed, f" for {max(lengths)} positions" if lengths else "")
        spare = max([_FIRST_CAPACITY, *lengths])
        if self._memory_limit is not None:
            spare = min(spare, (self._memory_limit - needed) // max(sum(per_position), 1))
        # If this is cut short the capacities differ, and these make the next call come here again.
        self._capacities = [-1] * len(lengths)
        for place, tensor in enumerate(tensors):
            if (group := tensor.group) is not None:
                array = _zeros(_shape(tensor, arrays[place], lengths[group] + spare), tensor.dtype)
                held = state.lengths[group]
                _front(tensor, array, held)[...] = _front(tensor, arrays[place], held)
                arrays[place] = array
        self._capacities = [length + spare for length in lengths]

    def _require_room(self, nbytes: int, purpose: str = "") -> None:
        if self._memory_limit is not None and nbytes > self._memory_limit:
            raise ResourceError(
                f"the stream needs {nbytes} bytes of state{purpose}, which is more than the "
                f"memory_limit of {self._memory_limit}; truncate it, or raise the limit"
            )

    def _filled(self, state: _State) -> list[Any]:
        """The arrays without their spare capacity."""
        return [
            array if t.group is None or array is None else _front(t, array, state.lengths[t.group])
            for t, array in zip(self._carry.tensors, state.arrays, strict=True)
        ]

    def _growing_lengths(self) -> list[int]:
        state, tensors = self._state, self._carry.tensors
        others = [place for place in self._replaced if None in tensors[place].axes]
        return [*state.lengths, *(_length_of(tensors[i], state.arrays[i]) for i in others)]

    def _starts_long(self) -> bool:
        pairs = zip(self._carry.tensors, self._initial.arrays, strict=True)
        return any(_length_of(tensor, array) for tensor, array in pairs if None in tensor.axes)


def first_arguments(program: Program, feeds: Feeds) -> list[Any]:
    """`checked_inputs` for any program. Carried tensors that are not fed start as in a stream."""
    if carry := Carry.of(program):
        initial = {}
        if isinstance(feeds, Mapping):
            initial = {t.name: feeds[t.name] for t in carry.tensors if t.name in feeds}
            feeds = {name: value for name, value in feeds.items() if name not in initial}
        feeds = Stream(program, carry, list, None, initial)._next_call(feeds)[2]
    return checked_inputs(program, feeds)


def _length_of(tensor: CarriedTensor, array: np.ndarray | None) -> int:
    return 0 if array is None else int(array.shape[tensor.axes.index(None)])


def _shape(tensor: CarriedTensor, array: np.ndarray, length: int) -> list[int]:
    return [length if axis is None else n for axis, n in zip(tensor.axes, array.shape, strict=True)]


def _front(tensor: CarriedTensor, array: Any, length: int) -> Any:
    return array[tuple(slice(length if axis is None else None) for axis in tensor.axes)]


def _zeros(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Pages of its own, so that capacity takes no memory before it is used or once it is freed."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    try:
        return np.ndarray(shape, dtype, mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE))
    except (OSError, OverflowError, ValueError):
        raise ResourceError(f"cannot allocate {nbytes} bytes for a stream's state") from None
