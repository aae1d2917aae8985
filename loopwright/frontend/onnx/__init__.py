"""ONNX models as graph modules."""

from loopwright.frontend.onnx.importer import Declaration, import_model, signature
from loopwright.frontend.onnx.specializing import NeedsValues

__all__ = ["Declaration", "NeedsValues", "import_model", "signature"]
