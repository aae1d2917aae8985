"""Finds every operator of a model that cannot be imported, before any of it is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches

import onnx

from loopwright.errors import InputError, UnsupportedError, suggest
from loopwright.frontend.onnx import schemas
from loopwright.frontend.onnx.converters import find_converter
from loopwright.frontend.onnx.source import describe, domain_of, opsets_of, subgraphs
from loopwright.frontend.onnx.tensors import FOUR_BIT, is_four_bit
from loopwright.graph.ops.custom import onnx_operator

#: The operators that can pass a tensor of four bits on.
_MOVES = ("Flatten", "Identity", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def local_functions(model: onnx.ModelProto) -> Functions:
    return {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}


def function_key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return domain_of(node.domain), node.op_type, node.overload


def is_supported(domain: str, name: str, opset: int) -> bool:
    if onnx_operator(domain, name) is not None:
        return True
    if domain in ("", schemas.ML) and schemas.find_schema(domain, name, opset) is None:
        return False
    found = find_converter(domain, name) or schemas.find_function(domain, name, opset)
    return found is not None and schemas.is_current(domain, name, opset)


def check_coverage(model: onnx.ModelProto) -> None:
    """Raises one error that lists all the missing operators."""
    missing: dict[str, list[onnx.NodeProto]] = {}
    for node, opsets in _primitive_nodes(model):
        domain = domain_of(node.domain)
        names = (domain, node.op_type, *node.output, *(a.name for a in node.attribute))
        if not all(isinstance(name, str) for name in names):  # protobuf gives bytes for these
            raise InputError(f"{describe(node)} is damaged: one of its names is not valid UTF-8")
        if domain not in opsets and not domain:
            raise InputError(f"{describe(node)} is a standard operator, but no opset is imported")
        if not is_supported(domain, node.op_type, opset := opsets.get(domain, 1)):
            name = f"{domain}.{node.op_type}" if domain else f"{node.op_type} of opset {opset}"
            missing.setdefault(name, []).append(node)
    if not missing:
        _check_four_bit_casts(model)
        return
    lines = [f"  {name}: {_uses(nodes)}" for name, nodes in sorted(missing.items())]
    oldest, newest = schemas.OLDEST_OPSET, schemas.NEWEST_OPSET
    advice = "lw.register_op adds an operator of your own."
    if not oldest <= opsets_of(model.opset_import).get("", oldest) <= newest:
        advice = f"Opsets {oldest} to {newest} are supported; convert the model to one of them."
    heading = "the model uses operators that are not supported:"
    raise UnsupportedError("\n".join([heading, *lines, advice]))


def _check_four_bit_casts(model: onnx.ModelProto) -> None:
    """A quantised result of four bits is held in eight, so CastLike cannot take its type."""
    nodes = [node for node, _ in _primitive_nodes(model)]
    makers = {name: node for node in nodes for name in node.output}
    stored = {tensor.name for tensor in model.graph.initializer if is_four_bit(tensor)}
    for cast in (node for node in nodes if node.op_type == "CastLike" and len(node.input) == 2):
        maker, seen = makers.get(cast.input[1]), set()
        while maker and maker.input and maker.op_type in _MOVES and id(maker) not in seen:
            seen.add(id(maker))
            maker = makers.get(maker.input[0])
        if maker and maker.op_type == "QuantizeLinear":
            codes = {a.i for a in maker.attribute if a.name == "output_dtype"}
            if codes & FOUR_BIT.keys() or stored.intersection(maker.input[2:]):
                raise UnsupportedError(f"{describe(cast)}: a cast to four bits is not supported")


def _uses(nodes: Sequence[onnx.NodeProto]) -> str:
    """The nodes of a missing operator, and the standard's name that it may be a slip for."""
    text = describe(nodes[0]) + f" and {len(nodes) - 1} more" * (len(nodes) > 1)
    domain, name = domain_of(nodes[0].domain), nodes[0].op_type
    standard = sorted(s.name for s in onnx.defs.get_all_schemas() if s.domain == domain)
    if name not in standard and get_close_matches(name, standard):
        return f"{text}; {suggest(name, standard)}"
    return text


def _primitive_nodes(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, dict[str, int]]]:
    """The nodes of the graph, of its subgraphs and of the functions it calls, but not the calls."""
    functions, entered = local_functions(model), set()
    outermost = opsets_of(model.opset_import)
    pending: list[tuple[Iterable[onnx.NodeProto], dict[str, int]]] = [(model.graph.node, outermost)]
    while pending:
        nodes, opsets = pending.pop()
        for node in nodes:
            pending += [(graph.node, opsets) for graph in subgraphs(node)]
            if (key := function_key(node)) not in functions:
                yield node, opsets
            elif key not in entered:
                entered.add(key)
                body = functions[key]
                pending.append((body.node, outermost | opsets_of(body.opset_import)))
