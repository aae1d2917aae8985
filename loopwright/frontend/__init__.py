"""ONNX models as graph modules."""

from loopwright.frontend.importer import Declaration, import_model, signature
from loopwright.frontend.specializing import NeedsValues

__all__ = ["Declaration", "NeedsValues", "import_model", "signature"]
