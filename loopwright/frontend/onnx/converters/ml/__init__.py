"""The converters of the domain ai.onnx.ml, which scikit-learn, XGBoost and LightGBM export to."""

from loopwright.frontend.onnx.converters.ml import (  # noqa: F401
    encoders,
    linear,
    preprocessing,
    trees,
)
