"""A converter for each ONNX operator. Importing a module here registers its converters."""

from functools import partial

from loopwright.frontend.onnx.converters import (  # noqa: F401
    control,
    decoders,
    elementwise,
    formulas,
    fused,
    gathering,
    legacy,
    ml,
    norms,
    optionals,
    packed,
    products,
    quantized,
    randomness,
    recurrences,
    reductions,
    resampling,
    routines,
    sequences,
    shapes,
    sliding,
    spectra,
    transformers,
)
from loopwright.frontend.onnx.precision import convert_widened
from loopwright.frontend.onnx.registry import CONVERTERS, Converter


def find_converter(domain: str, name: str) -> Converter | None:
    found = CONVERTERS.get((domain, name))
    return None if found is None else partial(convert_widened, found)
