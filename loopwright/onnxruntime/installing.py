"""`install`: making `import onnxruntime` give Loopwright's sessions."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from loopwright.onnxruntime import real
from loopwright.onnxruntime.binding import IOBinding
from loopwright.onnxruntime.errors import EXCEPTIONS
from loopwright.onnxruntime.session import InferenceSession

_MODULES = (
    "onnxruntime",
    "onnxruntime.capi",
    "onnxruntime.capi._pybind_state",
    "onnxruntime.capi.onnxruntime_pybind11_state",
    "onnxruntime.capi.onnxruntime_inference_collection",
)


@cache
def install() -> None:
    """From here on, every onnxruntime session that this process makes is Loopwright's.

    It may come before or after other libraries are imported. Sessions that exist are left alone.
    """
    if real.package is None:
        _provide_package()
    else:
        _patch_package()


def _patch_package() -> None:
    """Changes the classes in place, since libraries may already hold them or their subclasses."""
    session, binding = real.package.InferenceSession, real.package.IOBinding
    for name, member in vars(InferenceSession).items():
        if name == "__init__" or not name.startswith("__"):
            setattr(session, name, member)

    def new_session(kind: type, *arguments: Any, **keywords: Any) -> Any:
        return object.__new__(InferenceSession if kind is session else kind)

    def new_binding(kind: type, session: Any) -> Any:
        return object.__new__(IOBinding if kind is binding and session._stand_in else kind)

    session.__new__, binding.__new__ = staticmethod(new_session), staticmethod(new_binding)


def _provide_package() -> None:
    """Each of the modules that libraries import from has all the names."""
    stand_in = sys.modules["loopwright.onnxruntime"]
    names = {name: getattr(stand_in, name) for name in (*stand_in.__all__, "__version__")}
    for name in _MODULES:
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(names | EXCEPTIONS)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    _provide_distribution(stand_in.__version__)


def _provide_distribution(version: str) -> None:
    """Libraries ask importlib.metadata whether onnxruntime is there, and for its version."""
    from importlib import metadata

    class Distribution(metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            return f"Name: onnxruntime\nVersion: {version}\n" if filename == "METADATA" else None

        def locate_file(self, path: Any) -> Any:
            return path

    class Finder(metadata.DistributionFinder):
        def find_spec(self, *arguments: Any) -> None:
            return None

        def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
            if getattr(context, "name", None) == "onnxruntime":
                yield Distribution()

    sys.meta_path.append(Finder())
