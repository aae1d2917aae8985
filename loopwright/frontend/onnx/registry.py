"""The table of converters, by domain and operator name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from loopwright.frontend.onnx.node import OnnxNode

#: Gives a graph value, or a sequence with one for each of the node's outputs.
Converter = Callable[["OnnxNode"], Any]

_C = TypeVar("_C", bound=Converter)
CONVERTERS: dict[tuple[str, str], Converter] = {}


def converter(*names: str, domain: str = "") -> Callable[[_C], _C]:
    """Registers a function for every version of these operators; it can ask for `node.opset`.

    It is given float32 in place of float16, and its results are rounded back; see precision.py.
    """

    def register(function: _C) -> _C:
        for name in names:
            assert (domain, name) not in CONVERTERS, f"{name} has two converters"
            CONVERTERS[domain, name] = function
        return function

    return register
