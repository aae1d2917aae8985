"""The options of sessions and runs, and which of them only the real onnxruntime can honour."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

from loopwright.onnxruntime import real
from loopwright.target import resolve_threads

CPU = "CPUExecutionProvider"

_NOT_ACCELERATORS = (CPU, "AzureExecutionProvider")
_FREE_DIMENSION = "add_free_dimension_override_by_name"
_OTHER_WEIGHTS = (
    "add_initializer",
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
)


@real.preferred
class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@real.preferred
class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@real.preferred
class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@real.preferred
@dataclass(eq=False)
class SessionOptions:
    """Of these, Loopwright's speed depends only on `intra_op_num_threads`."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """`_note_calls` keeps the arguments."""

    def has_providers(self) -> bool:
        return False


@real.preferred
@dataclass(eq=False)
class RunOptions:
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")
    return entries[key]


@real.preferred
def get_available_providers() -> list[str]:
    return [CPU]


# The real options cannot be asked what these methods were given, so their calls are noted.
_calls: WeakKeyDictionary[Any, dict[str, list[Any]]] = WeakKeyDictionary()


def _note_calls(kind: type, name: str) -> None:
    if (method := getattr(kind, name, None)) is None:
        return

    def noting(self: Any, *args: Any, **keywords: Any) -> None:
        method(self, *args, **keywords)
        _calls.setdefault(self, {}).setdefault(name, []).append(args)

    setattr(kind, name, noting)


for _name in (_FREE_DIMENSION, *_OTHER_WEIGHTS):
    _note_calls(SessionOptions, _name)
_note_calls(RunOptions, "add_active_adapter")


def fixed_dimensions(options: SessionOptions) -> dict[str, int]:
    return dict(_calls.get(options, {}).get(_FREE_DIMENSION, ()))


def threads_of(options: SessionOptions) -> int:
    """No more than the usable cores, though a program may count those of the whole machine."""
    usable = resolve_threads(None)
    return min(options.intra_op_num_threads, usable) if options.intra_op_num_threads > 0 else usable


def why_unsupported(options: SessionOptions, providers: Sequence[Any] | None) -> str | None:
    """What a session asks for that Loopwright does not do. As in onnxruntime, a provider that is
    not available is passed over."""
    names = [each[0] if isinstance(each, tuple) else each for each in providers or ()]
    for name in names:
        if name not in _NOT_ACCELERATORS and name in get_available_providers():
            return f"the session asks for {name}"
    if not names and getattr(options, "has_providers", bool)():
        return "the session's options choose its providers"
    if used := [name for name in _OTHER_WEIGHTS if name in _calls.get(options, ())]:
        return f"the session's options give weights with {used[0]}"
    if options.enable_profiling:
        return "the session asks for onnxruntime's profile"
    if options.optimized_model_filepath and real.package is None:
        return "the session asks for onnxruntime's optimised model"
    return None


def has_adapters(options: RunOptions) -> bool:
    return options in _calls
