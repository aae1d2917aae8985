"""Strings, sequences, maps and optionals at a model's boundary, as onnxruntime passes them.

A program knows only numbers, tuples and data types, so it takes and gives them in these forms:

    strings                 int64 codes: places in the model's strings, then in the call's own
    sequence                a tuple of tensors, or (length, Braun tree)
    map                     (keys, values), sorted by key
    sequence of maps        a matrix, with a row for each map and a column for each key
    optional                (whether it has a value, the value or a blank one)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Literal

import numpy as np

from loopwright.errors import InputError, ShapeError
from loopwright.runtime.arrays import as_array
from loopwright.runtime.values import DataValue
from loopwright.vm.program import DataSpec, Port, Program, Spec, TensorSpec, TupleSpec

#: The key of a program's attributes that describes its interface.
ATTRIBUTE = "interface"
STRING = "string"

_EMPTY = DataValue("Empty", ())


@dataclass(frozen=True)
class ValueType:
    """The type of an input or output in ONNX's terms."""

    kind: Literal["tensor", "seq", "map", "optional"]
    dtype: str = "?"  # of a tensor, or of a map's keys
    shape: tuple[int | str | None, ...] | None = None
    element: ValueType | None = None  # what any other kind holds
    keys: tuple[int | str, ...] = ()  # of a map, if they are fixed

    @property
    def inner(self) -> ValueType:
        assert self.element is not None
        return self.element

    @property
    def is_plain(self) -> bool:
        return self.kind == "tensor" and self.dtype != STRING

    @property
    def spec(self) -> Spec:
        """How `model.inputs` and `model.outputs` show it."""
        if self.kind == "tensor":
            return TensorSpec(self.dtype, self.shape or ())
        return DataSpec(str(self))

    def __str__(self) -> str:
        if self.kind == "tensor":
            return self.dtype if self.shape is None else str(self.spec)
        return f"{self.kind}({f'{self.dtype}, ' * (self.kind == 'map')}{self.element})"

    def to_json(self) -> list[Any]:
        shape = None if self.shape is None else list(self.shape)
        return [self.kind, self.dtype, shape, self.element and self.element.to_json(), [*self.keys]]

    @staticmethod
    def from_json(data: Sequence[Any]) -> ValueType:
        kind, dtype, shape, element, keys = data
        inner = element and ValueType.from_json(element)
        return ValueType(kind, dtype, None if shape is None else tuple(shape), inner, tuple(keys))


def describe(
    inputs: Mapping[str, ValueType], outputs: Mapping[str, ValueType], strings: Sequence[str]
) -> dict[str, Any]:
    """The attributes of a program with these inputs and outputs, and these strings of its own."""
    sides = {
        side: {name: type_.to_json() for name, type_ in types.items() if not type_.is_plain}
        for side, types in (("inputs", inputs), ("outputs", outputs))
    }
    return {ATTRIBUTE: {**sides, "strings": list(strings)}} if any(sides.values()) else {}


def with_absent(feeds: Any, types: Mapping[str, ValueType]) -> Any:
    """The feeds, with None for each optional input that they leave out."""
    absent = {name: None for name, type_ in types.items() if type_.kind == "optional"}
    return {**absent, **feeds} if absent and isinstance(feeds, Mapping) else feeds


def normalized(value: Any, type_: ValueType, what: str) -> Any:
    """What a user fed, checked against the kind and dtype: as an array, a list, a dict or None."""
    match type_.kind:
        case "tensor" if type_.dtype == STRING:
            return _as_strings(value, what)
        case "tensor":
            return as_array(value, type_.dtype, what)
        case "optional":
            return None if value is None else normalized(value, type_.inner, what)
        case "seq" if isinstance(value, list | tuple):
            return [normalized(item, type_.inner, f"{what}[{i}]") for i, item in enumerate(value)]
        case "map" if isinstance(value, Mapping):
            keys = _column(list(value), type_.dtype, f"each key of {what}")
            values = _column(list(value.values()), type_.inner.dtype, f"each value of {what}")
            return dict(sorted(zip(keys, values, strict=True)))
    wanted = "a list" if type_.kind == "seq" else "a dict"
    raise InputError(f"{what} is {type_}, so it must be {wanted}, not {type(value).__name__}")


def _column(items: list[Any], dtype: str, what: str) -> list[Any]:
    items = [item.item() if isinstance(item, np.generic) else item for item in items]
    allowed = str if dtype == STRING else int | float
    if strays := [item for item in items if not isinstance(item, allowed)]:
        raise InputError(f"{what} must be {dtype}, not {strays[0]!r:.80}")
    return items if dtype == STRING else list(as_array(items, dtype, what).tolist())


def _as_strings(value: Any, what: str) -> np.ndarray:
    """As in onnxruntime, any other object among strings counts as its text, such as "nan"."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise InputError(f"{what} is a masked array; pass array.filled(value)")
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSUT":
        raise InputError(f"{what} must hold strings, but it is {value.dtype}")
    try:
        array = np.asarray(value, object)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} cannot be read as an array of strings: {error}") from None
    texts = [item if type(item) is str else _as_text(item, what) for item in array.flat]
    return np.array(texts, object).reshape(array.shape)


def _as_text(item: Any, what: str) -> str:
    if isinstance(item, list | tuple | dict | np.ndarray):
        raise InputError(f"{what} must be an array of strings, but holds a {type(item).__name__}")
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)


class Interface:
    """Converts the values of a call to the program's forms, and its results back.

    `unseen` belongs to one call. It numbers the strings that are not the model's own.
    """

    def __init__(self, program: Program) -> None:
        facts = program.attributes[ATTRIBUTE]
        self.types, given = (
            {name: ValueType.from_json(data) for name, data in facts[side].items()}
            for side in ("inputs", "outputs")
        )
        self.inputs = [_shown(port, self.types) for port in program.inputs]
        self.outputs = [_shown(port, given) for port in program.outputs]
        self._ports = program.inputs
        self._results = [given.get(port.name) for port in program.outputs]
        self._strings = np.array(facts["strings"], object)
        self._codes = {text: code for code, text in enumerate(facts["strings"])}

    @staticmethod
    def of(program: Program) -> Interface | None:
        """None if the program takes and gives its values as they are."""
        return Interface(program) if ATTRIBUTE in program.attributes else None

    def encode(self, values: Sequence[Any], unseen: dict[str, int]) -> list[Any]:
        encoded = list(values)
        for place, port in enumerate(self._ports if self.types else ()):
            if type_ := self.types.get(port.name):
                what = f"input {port.name!r}"
                value = normalized(values[place], type_, what)
                encoded[place] = self._encode(value, type_, port.spec, what, unseen)
        return encoded

    def decode(self, place: int, result: Any, unseen: dict[str, int]) -> Any:
        type_ = self._results[place]
        return result if type_ is None else self._decode(result, type_, unseen)

    def _encode(
        self, value: Any, type_: ValueType, spec: Spec, what: str, unseen: dict[str, int]
    ) -> Any:
        if isinstance(spec, TensorSpec):
            shown = TensorSpec(type_.dtype, spec.shape)
            sizes = zip(spec.shape, value.shape, strict=False)
            if value.ndim != len(spec.shape) or any(type(e) is int and e != n for e, n in sizes):
                raise ShapeError(f"{what} must be {shown}, but it has shape {value.shape}")
            return self._coded(value, unseen) if type_.dtype == STRING else value
        assert isinstance(spec, TupleSpec)
        inner = type_.inner
        if type_.kind == "map":
            return tuple(
                self._coded(np.array(items, object), unseen) if dtype == STRING else items
                for items, dtype in (([*value], type_.dtype), ([*value.values()], inner.dtype))
            )
        if type_.kind == "optional":
            if value is None:
                return False, _blank(spec.fields[1])
            return True, self._encode(value, inner, spec.fields[1], what, unseen)
        specs = spec.fields
        if is_tree := _is_tree(spec):
            specs = (TensorSpec(inner.dtype, inner.shape or ()),) * len(value)
        items = [
            self._encode(item, inner, own, f"{what}[{place}]", unseen)
            for place, (item, own) in enumerate(zip(value, specs, strict=True))
        ]
        return (len(items), _tree_of(items)) if is_tree else tuple(items)

    def _coded(self, texts: np.ndarray, unseen: dict[str, int]) -> np.ndarray:
        own = self._codes
        codes = [
            own[text] if text in own else unseen.setdefault(text, len(own) + len(unseen))
            for text in texts.flat
        ]
        return np.array(codes, np.int64).reshape(texts.shape)

    def _decode(self, value: Any, type_: ValueType, unseen: dict[str, int]) -> Any:
        if type_.kind == "tensor":
            return self._texts(value, unseen) if type_.dtype == STRING else value
        inner = type_.inner
        if inner.keys:
            return list(map(dict, map(zip, repeat(inner.keys), np.asarray(value).tolist())))
        if type_.kind == "optional":
            return self._decode(value[1], inner, unseen) if np.asarray(value[0]) else None
        if type_.kind == "map":
            columns = [
                (self._texts(column, unseen) if dtype == STRING else np.asarray(column)).tolist()
                for column, dtype in zip(value, (type_.dtype, inner.dtype), strict=True)
            ]
            return dict(zip(*columns, strict=True))
        if value and isinstance(value[-1], DataValue):
            value = _items_of(value[1], int(np.asarray(value[0])))
        return [self._decode(item, inner, unseen) for item in value]

    def _texts(self, codes: Any, unseen: dict[str, int]) -> np.ndarray:
        table = np.append(self._strings, np.array([*unseen], object)) if unseen else self._strings
        places = np.asarray(codes)
        texts: np.ndarray = table[places.reshape(-1)].reshape(places.shape)
        return texts


def _shown(port: Port, types: Mapping[str, ValueType]) -> Port:
    if (type_ := types.get(port.name)) is None:
        return port
    return Port(port.name, replace(type_, shape=port.shape).spec)


def _is_tree(spec: TupleSpec) -> bool:
    return bool(spec.fields) and isinstance(spec.fields[-1], DataSpec)


def _blank(spec: Spec) -> Any:
    if isinstance(spec, TensorSpec):
        return np.zeros([e if isinstance(e, int) else 0 for e in spec.shape], spec.dtype)
    return tuple(map(_blank, spec.fields)) if isinstance(spec, TupleSpec) else _EMPTY


def _tree_of(items: Sequence[Any]) -> DataValue:
    if not items:
        return _EMPTY
    return DataValue("Fork", (items[0], _tree_of(items[1::2]), _tree_of(items[2::2])))


def _items_of(tree: DataValue, count: int) -> list[Any]:
    if not count:
        return []
    root, left, right = tree.fields
    items = [root] * count
    items[1::2], items[2::2] = _items_of(left, count // 2), _items_of(right, (count - 1) // 2)
    return items
