"""Importing this package fills the table of converters."""

from loopwright.frontend.torch.converters import (  # noqa: F401
    elementwise,
    encoders,
    indexing,
    layers,
    reductions,
    shapes,
    sliding,
)
