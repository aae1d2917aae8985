"""Which ONNX operators can be imported: by a converter, or by the standard's own function."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from loopwright.frontend.onnx import converters
from loopwright.frontend.onnx.precision import convert_widened

if TYPE_CHECKING:
    from loopwright.frontend.onnx.node import Node

#: Gives a graph value, or a sequence with one for each of the node's outputs.
Converter = Callable[["Node"], Any]

_C = TypeVar("_C", bound=Converter)
_converters: dict[tuple[str, str], Converter] = {}


def converter(*names: str, domain: str = "") -> Callable[[_C], _C]:
    """Registers a function for every version of these operators; it can ask for `node.opset`.

    It is given float32 in place of float16, and its results are rounded back; see precision.py.
    """

    def register(function: _C) -> _C:
        for name in names:
            assert (domain, name) not in _converters, f"{name} has two converters"
            _converters[domain, name] = function
        return function

    return register


@functools.cache
def _load() -> None:
    for module in pkgutil.iter_modules(converters.__path__):
        importlib.import_module(f"{converters.__name__}.{module.name}")


def find_converter(domain: str, name: str) -> Converter | None:
    _load()
    found = _converters.get((domain, name))
    return None if found is None else functools.partial(convert_widened, found)
