"""onnxruntime's functions about the whole process, for where the real one is not installed."""

from __future__ import annotations

from typing import Any

from loopwright.onnxruntime import real
from loopwright.onnxruntime.options import get_available_providers

#: The release whose interface the stand-in follows.
VERSION: str = getattr(real.package, "__version__", "1.32.0")


@real.preferred
def get_version_string() -> str:
    return VERSION


@real.preferred
def get_device() -> str:
    return "CPU"


@real.preferred
def get_all_providers() -> list[str]:
    return get_available_providers()


def _nothing_to_set(*arguments: Any, **keywords: Any) -> None:
    """Loopwright has no such log, sends no telemetry, and loads no such libraries."""


def _setting(name: str) -> Any:
    return getattr(real.package, name, _nothing_to_set)


set_default_logger_severity = _setting("set_default_logger_severity")
set_default_logger_verbosity = _setting("set_default_logger_verbosity")
disable_telemetry_events = _setting("disable_telemetry_events")
enable_telemetry_events = _setting("enable_telemetry_events")
preload_dlls = _setting("preload_dlls")
