"""The JSON form of expressions and DAGs.

An expression is a list of nodes, each of which names its operands by their earlier position:
  ["const", dtype, value]   ["dim", name]   ["axis", place]   ["load", tensor, [indices]]
  ["sum", [terms], [coefficients], constant]   [operation, dtype, [operands]]
Decoding goes through the same checks as building a DAG by hand.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from loopwright.compute_dag.expr import dtypes, index, scalar
from loopwright.compute_dag.expr.nodes import Axis, Const, Dim, Expr, Extent, Load, Op, Reduce, Sum
from loopwright.compute_dag.expr.numerics import DOTS
from loopwright.compute_dag.expr.rewrite import make_op, substitute
from loopwright.compute_dag.tensor import Tensor, define, dim, placeholder, reduce
from loopwright.errors import InputError, LoopwrightError, UnsupportedError

if TYPE_CHECKING:
    from loopwright.compute_dag.dag import ComputeDAG

FORMAT = 1

_ARITY = (
    dict.fromkeys(scalar.UNARY | {"cast", "bitcast"}, 1)
    | dict.fromkeys(scalar.BINARY, 2)
    | dict.fromkeys(("where", "checked", *DOTS), 3)
)


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with a number added to each that has come before."""
    taken: dict[str, int] = {}
    for name in names:
        candidate = name
        while candidate in taken:
            taken[name] += 1
            candidate = f"{name}_{taken[name]}"
        taken[candidate] = 1
    return list(taken)


def encode_node(
    node: Expr, args: list[Any], axes: Sequence[Axis], tensors: Mapping[Tensor, int]
) -> list[Any]:
    if isinstance(node, Const):
        return [
            "const",
            node.dtype,
            repr(node.value) if node.dtype in dtypes.FLOATS else node.value,
        ]
    if isinstance(node, Dim):
        return ["dim", node.name]
    if isinstance(node, Axis):
        return ["axis", next(i for i, axis in enumerate(axes) if axis is node)]
    if isinstance(node, Load):
        return ["load", tensors[node.source], args]
    if isinstance(node, Sum):
        return ["sum", args, list(node.coefficients), node.constant]
    assert isinstance(node, Op)
    return [node.op, node.dtype, args]


def encode_expr(
    e: Extent, axes: Sequence[Axis] = (), tensors: Mapping[Tensor, int] | None = None
) -> Any:
    """An int for a known size, a name for a dimension, else a list of nodes."""
    if not isinstance(e, Expr) or isinstance(e, Dim):
        return e.name if isinstance(e, Dim) else e
    places: dict[Expr, int] = {}
    nodes: list[Any] = []
    for node in e.walk():
        places[node] = len(nodes)
        nodes.append(encode_node(node, [places[a] for a in node.args], axes, tensors or {}))
    return nodes


def decode_expr(data: Any, axes: Sequence[Axis] = (), tensors: Sequence[Tensor] = ()) -> Extent:
    if isinstance(data, str):
        return dim(data)
    if type(data) is int:
        return data
    if not isinstance(data, list | tuple):
        raise ValueError(f"{data!r:.80} is not a whole number, a name or a list of nodes")
    nodes: list[Expr] = []
    for item in data:
        nodes.append(_decode_node(item, nodes, axes, tensors))
    return nodes[-1]


def _pick(items: Sequence[Any], place: Any) -> Any:
    if type(place) is not int or not 0 <= place < len(items):
        raise ValueError(f"{place!r} does not refer to an earlier item")
    return items[place]


def _decode_node(
    item: Any, nodes: list[Expr], axes: Sequence[Axis], tensors: Sequence[Tensor]
) -> Any:
    match item:
        case ["const", dtype, value]:
            dtype = dtypes.as_dtype(dtype)
            return Const(float(value) if dtype in dtypes.FLOATS else value, dtype)
        case ["dim", name]:
            return dim(name)
        case ["axis", place]:
            return _pick(axes, place)
        case ["load", source, list(args)]:
            return _pick(tensors, source)[[_pick(nodes, arg) for arg in args]]
        case ["sum", list(args), list(coefficients), int(constant)]:
            terms = [scalar.cast(_pick(nodes, arg), dtypes.INDEX) for arg in args]
            return index.combine(zip(terms, map(int, coefficients), strict=True), constant)
        case ["product", "int64", list(args)]:
            terms = [scalar.cast(_pick(nodes, arg), dtypes.INDEX) for arg in args]
            return make_op("product", tuple(terms), dtypes.INDEX)
        case [str(op), dtype, list(args)] if _ARITY.get(op) == len(args):
            operands = [_pick(nodes, arg) for arg in args]
            if op in DOTS:
                return scalar.dot(op, *operands)
            if op == "checked":
                operands[:2] = [scalar.cast(operand, dtypes.INDEX) for operand in operands[:2]]
            return make_op(op, tuple(operands), dtypes.as_dtype(dtype))
    raise ValueError(f"unknown node {str(item)[:80]}")


def describe(
    dag: ComputeDAG, encode: Callable[[Extent, Sequence[Axis]], Any], named: bool
) -> dict[str, Any]:
    tensors = []
    for tensor in dag.tensors:
        entry: dict[str, Any] = {"name": tensor.name} if named else {}
        entry |= {"dtype": tensor.dtype, "shape": [encode(e, ()) for e in tensor.shape]}
        if (body := tensor.body) is None:
            entry["constant"] = tensor.constant
        else:
            axes = tensor.axes + tensor.reduce_axes
            if named:
                entry["axes"] = [axis.name for axis in axes]
            if isinstance(body, Reduce):
                over = [encode(index.as_extent(axis.extent), ()) for axis in body.axes]
                entry["reduce"] = {"op": body.op, "extents": over}
                body = body.args[0]
            entry["body"] = encode(body, axes)
        tensors.append(entry)
    places = {tensor: place for place, tensor in enumerate(dag.tensors)}
    return {
        "tensors": tensors,
        "outputs": [places[tensor] for tensor in dag.outputs],
        "requires": [encode(condition, ()) for condition in dag.requires],
    }


def encode_dag(dag: ComputeDAG) -> dict[str, Any]:
    places = {tensor: place for place, tensor in enumerate(dag.tensors)}

    def encode(e: Extent, axes: Sequence[Axis]) -> Any:
        # An axis's serial orders terms, and depends on what else the process has built.
        steady = [Axis(a.name, a.extent, a.reduces, -1 - place) for place, a in enumerate(axes)]
        if axes and isinstance(e, Expr):
            e = substitute(e, dict(zip(axes, steady, strict=True)))
        return encode_expr(e, steady, places)

    return {"format": FORMAT, **describe(dag, encode, named=True), "stray_reads": dag.stray_reads}


def decode_dag(text: str | bytes | Mapping[str, Any]) -> tuple[list[Tensor], dict[str, Any]]:
    """The arguments of ComputeDAG."""
    try:
        if isinstance(text, str):
            text = text.removeprefix("\ufeff")
        data = text if isinstance(text, Mapping) else json.loads(text)
        if data["format"] != FORMAT:
            raise UnsupportedError(f"the DAG has format {data['format']!r}; this version reads 1")
        tensors: list[Tensor] = []
        for entry in data["tensors"]:
            tensors.append(_decode_tensor(entry, tensors))
        listed = [tensor for tensor in tensors if tensor.body is None]
        listed += [_pick(tensors, place) for place in data["outputs"]]
        requires = [decode_expr(condition) for condition in data.get("requires", ())]
        return listed, {"requires": requires, "stray_reads": data.get("stray_reads", "refuse")}
    except LoopwrightError:
        raise
    except KeyError as error:
        raise InputError(f"not a valid DAG: the field {error} is missing") from None
    except (
        ValueError,
        TypeError,
        IndexError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(f"not a valid DAG: {error}") from None


def _decode_tensor(entry: Any, earlier: list[Tensor]) -> Tensor:
    shape = [decode_expr(extent) for extent in entry["shape"]]
    header = placeholder(shape, entry["dtype"], entry["name"], entry.get("constant", False))
    if "body" not in entry:
        return header
    reduction = entry.get("reduce", {"op": "sum", "extents": []})
    if reduction["op"] not in scalar.COMBINERS:
        raise ValueError(f"unknown reduction {reduction['op']!r}")
    span = placeholder([decode_expr(e) for e in reduction["extents"]], "bool", header.name).shape
    axes = tuple(
        Axis.fresh(str(name), extent, reduces=place >= header.ndim)
        for place, (name, extent) in enumerate(zip(entry["axes"], header.shape + span, strict=True))
    )
    body = index.as_index(decode_expr(entry["body"], axes, earlier))
    if span:
        body = reduce(reduction["op"], body, axes[header.ndim :])
    if body.dtype != header.dtype:
        raise ValueError(f"{header!r} has a body of type {body.dtype}")
    return define(header.name, axes[: header.ndim], body)
