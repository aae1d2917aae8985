"""What a session says about its model: the inputs, the outputs and the metadata.

It is kept in the cache beside the executable, so that a second opening need not import onnx.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loopwright.api.model_cache import model_shelf
from loopwright.vm.compiler.object_cache import source_digest


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str  # such as "tensor(float)"
    sizes: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, since libraries write their own sizes into it."""
        return list(self.sizes)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Description:
    inputs: list[NodeArg]
    overridable_initializers: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata


def describe(model: str | bytes, digest: str, fixed: Mapping[str, int]) -> Description:
    """`digest` is that of the model's bytes. `fixed` gives sizes to named dimensions."""
    shelf = model_shelf()
    key = shelf.key("description", source_digest("."), digest)
    if found := shelf.get(key):
        facts = json.loads(found[1][0])
    else:
        from loopwright.onnxruntime.declarations import read_declarations

        facts = read_declarations(model, digest)
        shelf.put(key, None, [json.dumps(facts).encode()])
        shelf.prune()

    def arguments(listed: list[Any]) -> list[NodeArg]:
        return [
            NodeArg(name, kind, tuple(fixed.get(size, size) for size in shape))
            for name, kind, shape in listed
        ]

    inputs, initializers, outputs = map(arguments, facts["values"])
    return Description(inputs, initializers, outputs, ModelMetadata(**facts["metadata"]))
