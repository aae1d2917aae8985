"""Accepting PyTorch's exported programs, without importing torch for any other model."""

from __future__ import annotations

import sys
from typing import Any

from loopwright.errors import InputError


def import_if_exported(model: Any) -> Any:
    """A `torch.export.ExportedProgram` as a graph module, and any other model as it is."""
    if (torch := sys.modules.get("torch")) is None:
        return model
    if isinstance(model, torch.nn.Module):
        raise InputError(
            "a PyTorch module needs example inputs: pass torch.export.export(module, example), "
            'or use torch.compile(module, backend="loopwright")'
        )
    if not isinstance(model, torch.export.ExportedProgram):
        return model
    from loopwright.frontend.torch.exported import import_program

    return import_program(model)
