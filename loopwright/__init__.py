"""Loopwright: a tensor compiler that tunes itself.

__init__.pyi lists the public names. Each loads on first use, so that the command line starts
quickly and `load` stays light.
"""

import time

import lazy_loader

from loopwright.system.forking import postponing_fork

__version__ = "0.1.0"
_IMPORTED = time.time()  # source that is newer than this may not be what this process runs

_load, __dir__, _NAMES = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _NAMES if name not in ("graph", "onnx_backend")]


def __getattr__(name: str) -> object:
    # A child that is forked in the middle of an import would wait for ever for that module.
    return (postponing_fork(_load) if name in _NAMES else _load)(name)
