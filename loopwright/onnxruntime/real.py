"""The real onnxruntime, where it is installed.

Its options, values and exceptions are then the stand-in's own, and its session is the base class
of ours, so that objects pass freely between code that imports the one and the other.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeVar

_T = TypeVar("_T")

package: Any = import_module("onnxruntime") if find_spec("onnxruntime") else None
extension: ModuleType | None = package and import_module("onnxruntime.capi._pybind_state")


def base(name: str) -> Any:
    """The real class of this name, to derive from."""
    return getattr(package, name, object)


def preferred(substitute: _T) -> _T:
    """A decorator: the real class or function of the same name if there is one, else this one."""
    found: _T = getattr(package, substitute.__name__, substitute)  # type: ignore[attr-defined]
    return found
