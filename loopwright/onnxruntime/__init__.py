"""A stand-in for onnxruntime's Python interface; see docs/adopting.md.

Import it in place of onnxruntime, or call `install()` to give other libraries its sessions.
"""

from typing import Any

from loopwright.onnxruntime import real
from loopwright.onnxruntime.autotuning import tuning
from loopwright.onnxruntime.binding import IOBinding
from loopwright.onnxruntime.description import ModelMetadata, NodeArg
from loopwright.onnxruntime.errors import EXCEPTIONS, FallbackWarning
from loopwright.onnxruntime.installing import install
from loopwright.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
)
from loopwright.onnxruntime.runtime import (
    VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from loopwright.onnxruntime.session import InferenceSession
from loopwright.onnxruntime.values import OrtValue

__version__ = VERSION
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "FallbackWarning",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "tuning",
]


def __getattr__(name: str) -> Any:
    """The exceptions, and whatever else the real package has, such as `capi`."""
    if name in EXCEPTIONS:
        return EXCEPTIONS[name]
    if not name.startswith("_") and hasattr(real.package, name):
        return getattr(real.package, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
