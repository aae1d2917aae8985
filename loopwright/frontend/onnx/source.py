"""Reading a model, and the checks of its structure that need no types."""

from __future__ import annotations

import heapq
import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from loopwright.errors import InputError
from loopwright.frontend.onnx.tensors import Folder

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def folder_of(source: ModelSource) -> Folder | None:
    """Where the external data of a model file may lie. Bytes and protos have no such place."""
    if not isinstance(source, str | os.PathLike):
        return None
    return Folder(Path(source).absolute().parent, Path(source).resolve().parent)


def read_model(
    source: ModelSource, watch: Callable[[bytes], None] | None = None
) -> onnx.ModelProto:
    """The model, without its external data. `watch` is shown the bytes of a file."""
    if isinstance(source, onnx.ModelProto):
        model, what = source, "the model"
    elif isinstance(source, bytes | bytearray | memoryview):
        model, what = _parse(bytes(source), "the model"), "the model"
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        try:
            data = path.read_bytes()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read the model {path}: {reason}") from None
        if watch:
            watch(data)
        model, what = _parse(data, str(path)), str(path)
    else:
        raise InputError(f"expected an ONNX file, its bytes or a ModelProto, not {source!r:.80}")
    if not model.HasField("graph") or not model.opset_import:
        lacking = "operator set" if model.HasField("graph") else "graph"
        raise InputError(f"{what} is truncated, or is not an ONNX model: it has no {lacking}")
    if not model.graph.output:
        raise InputError(f"{what} has no outputs")
    return model


def _parse(data: bytes, what: str) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{what} is a Git LFS pointer, not the model; run `git lfs pull`")
    if data.startswith(b"\x89LWX"):
        raise InputError(f"{what} is compiled already; open it with lw.load, or pass its ONNX file")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InputError(f"{what} is truncated, or is not an ONNX model") from None
    return model


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def describe(node: onnx.NodeProto) -> str:
    """How messages name a node."""
    if node.name:
        return f"node {node.name!r} ({node.op_type})"
    made = next((name for name in node.output if name), None)
    return f"the {node.op_type} node" + (f" that makes {made!r}" if made else "")


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor whose data lies in another file, whether or not anything uses it."""
    defaults = [attribute for body in model.functions for attribute in body.attribute_proto]
    nodes = [node for body in model.functions for node in body.node]
    found = [*_graph_tensors(model.graph), *_attribute_tensors(defaults)]
    found += [tensor for node in nodes for tensor in _attribute_tensors(node.attribute)]
    return (tensor for tensor in found if tensor.data_location == onnx.TensorProto.EXTERNAL)


def _graph_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        yield from _attribute_tensors(node.attribute)


def _attribute_tensors(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        if attribute.HasField("g"):
            yield from _graph_tensors(attribute.g)


def names_read(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from outside themselves."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = {value.name for value in (*graph.input, *graph.initializer)}
        local.update(sparse.values.name for sparse in graph.sparse_initializer)
        local.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*used, *(o.name for o in graph.output)) if name not in local]
    return names


def needed_in_order(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Container[str]
) -> list[onnx.NodeProto]:
    """The nodes on which the outputs depend, each after its producers, else in the file's order."""
    producer = _producers(nodes)
    sources: dict[int, set[int]] = {}
    pending = []
    for name in outputs:
        if name in producer:
            pending.append(producer[name])
        elif name and name not in given:
            raise InputError(f"nothing produces the output {name!r}")
    while pending:
        if (place := pending.pop()) in sources:
            continue
        names = names_read(nodes[place])
        for name in names:
            if name not in producer and name not in given:
                raise InputError(f"{describe(nodes[place])} reads {name!r}, which nothing produces")
        sources[place] = {producer[name] for name in names if name in producer}
        pending += sources[place]
    return [nodes[place] for place in _sorted(sources, nodes)]


def _producers(nodes: Sequence[onnx.NodeProto]) -> dict[str, int]:
    producer: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producer:
                first = describe(nodes[producer[name]])
                raise InputError(f"{name!r} is produced twice: by {first} and by {describe(node)}")
            producer[name] = place
    return producer


def _sorted(sources: dict[int, set[int]], nodes: Sequence[onnx.NodeProto]) -> list[int]:
    readers: dict[int, list[int]] = {place: [] for place in sources}
    for place, producers in sources.items():
        for producer in producers:
            readers[producer].append(place)
    ready = sorted(place for place, producers in sources.items() if not producers)
    order = []
    while ready:
        order.append(place := heapq.heappop(ready))
        for reader in readers[place]:
            sources[reader].remove(place)
            if not sources[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(sources):
        place, seen = next(place for place, waiting in sources.items() if waiting), set()
        while place not in seen:  # walking backwards must end on the cycle itself
            seen.add(place)
            place = min(sources[place])
        raise InputError(f"the graph has a cycle: {describe(nodes[place])} needs its own result")
    return order
