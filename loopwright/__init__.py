"""Loopwright: a tensor compiler that tunes itself.

Names load on first use, so that the command line starts quickly and `load` stays light.
"""

import time
from importlib import import_module
from typing import Any

__version__ = "0.1.0"
_IMPORTED = time.time()  # source that is newer than this may not be what this process runs

_HOMES = {
    "errors": "LoopwrightError InputError ShapeError ScheduleError UnsupportedError ResourceError",
    "compute_dag": "ComputeDAG Tensor cast compute dim placeholder reduce_axis where",
    "compute_dag.functions": (
        "sum prod max min maximum minimum clip abs negative sign square sqrt power fmod exp expm1 "
        "log log1p log2 log10 erf sigmoid sin cos tan sinh cosh tanh arcsin arccos arctan arctan2 "
        "arcsinh arccosh arctanh floor ceil trunc rint round isnan isinf isfinite"
    ),
    "loop_state": "Schedule",
    "graph": "register_op",
    "scheduler.rules.space": "register_rule",
    "api.schedules": "sketches sample_schedules measure",
    "api.kernels": "build",
    "api.tuning": "tune",
    "api.compiling": "compile",
    "api.loading": "load",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in ("graph", "onnx_backend"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    # A child that is forked in the middle of an import would wait for ever for that module.
    import_whole = import_module(f"{__name__}.system.forking").postponing_fork(import_module)
    value = getattr(import_whole(f"{__name__}.{_HOME_OF[name]}"), name)
    return globals().setdefault(name, value)


def __dir__() -> list[str]:
    return [*__all__, "graph", "onnx_backend"]
