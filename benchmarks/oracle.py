"""An ONNX model evaluated in float64 by NumPy, to judge Loopwright and onnxruntime alike.

A quantised model has no one right output. A value that lies within float32's error of a tie may
round either way, and the step that it then takes changes every later layer. So `audit` judges each
layer alone: the oracle computes it from the 8-bit tensors that the engine itself gave it, and
leaves the result unrounded. The engine's integers must be within half a step of that.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from scipy.special import erf

Tensors = dict[str, np.ndarray]

# The error that float32 may leave in one layer: in a float tensor, as a share of its largest value,
# and in an 8-bit one, in steps beyond the half that rounding takes.
FLOAT_TOLERANCE = 1e-5
STEP_TOLERANCE = 1e-3
# The same for the whole of Piper, whose flows magnify an error several hundred times.
MAGNIFIED_TOLERANCE = 1e-3


def windows(kernel, positions, strides, dilations):
    """For each tap of a kernel, its index and the slices that it meets at so many positions."""
    strides, dilations = strides or [1] * len(kernel), dilations or [1] * len(kernel)
    for tap in np.ndindex(*kernel):
        starts = np.multiply(tap, dilations)
        stops = starts + (np.array(positions) - 1) * strides + 1
        yield (..., *tap), (..., *map(slice, starts, stops, strides))


def patches(x, fill, *, kernel_shape, pads, strides=None, dilations=None):
    """For each tap of a kernel, its index and the element of `x` that it meets at each output."""
    x = np.pad(x, [(0, 0), (0, 0), *np.reshape(pads, (2, -1)).T], constant_values=fill)
    reach = (np.array(kernel_shape) - 1) * (dilations or 1) + 1
    shape = (x.shape[2:] - reach) // (strides or 1) + 1
    return [(tap, x[window]) for tap, window in windows(kernel_shape, shape, strides, dilations)]


def conv(x, weight, bias=None, *, group=1, **geometry):
    taps, y = patches(x, 0, **geometry), 0
    for tap, patch in taps:
        matrices = weight[tap].reshape(group, -1, weight.shape[1]).copy()
        y += matrices @ patch.reshape(len(x), group, weight.shape[1], -1)
    y = y.reshape(len(x), len(weight), *taps[0][1].shape[2:])
    return y if bias is None else y + along(bias, y, 1)


def max_pool(x, *, ceil_mode=0, **geometry):
    if ceil_mode:
        raise NotImplementedError("MaxPool with ceil_mode")
    return np.max([patch for _, patch in patches(x, x.min(), **geometry)], axis=0)


def conv_transpose(x, weight, bias=None, *, pads, strides, dilations, kernel_shape, group=1):
    shape = (np.array(x.shape[2:]) - 1) * strides + (np.array(kernel_shape) - 1) * dilations + 1
    y = np.zeros((len(x), weight.shape[1] * group, *shape))
    for tap, window in windows(kernel_shape, x.shape[2:], strides, dilations):
        matrices = weight[tap].reshape(group, -1, weight.shape[1]).mT.copy()
        y[window] += (matrices @ x.reshape(len(x), group, matrices.shape[2], -1)).reshape(
            y[window].shape
        )
    before, after = np.reshape(pads, (2, -1))
    y = y[..., *map(slice, before, shape - after)]
    return y if bias is None else y + along(bias, y, 1)


def along(parameter, x, axis):
    """One value, or one for each index of an axis of `x`, shaped to broadcast."""
    if np.size(parameter) == 1:
        return np.reshape(parameter, ())
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def dequantize(x, scale, zero=0, *, axis=1):
    return (x.astype("float64") - along(zero, x, axis)) * along(scale, x, axis)


def steps(x, scale, zero, *, axis=1):
    """QuantizeLinear without its rounding."""
    limits = np.iinfo(zero.dtype)
    return np.clip(x / along(scale, x, axis) + along(zero, x, axis), limits.min, limits.max)


def dynamic_steps(x, engine_scale, engine_zero):
    """The zero point is rounded too, so the values are placed on the engine's own grid."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / 255 or 1.0
    return steps(x, engine_scale, engine_zero), scale, -low / scale


def qlinear_conv(*inputs, **geometry):
    x, weight, result, bias = inputs[:3], inputs[3:6], inputs[6:8], inputs[8:]
    bias = [integers * x[1] * weight[1] for integers in bias]
    return steps(conv(dequantize(*x), dequantize(*weight, axis=0), *bias, **geometry), *result)


def qgemm(*inputs, alpha=1.0, transB=0):
    a, b, bias, result = inputs[:3], inputs[3:6], inputs[6], inputs[7:]
    product = dequantize(*a) @ dequantize(b[0].T if transB else b[0], *b[1:])
    return steps(alpha * (product + bias * a[1] * b[1]), *result)


def qlinear_add(*inputs):
    return steps(dequantize(*inputs[:3]) + dequantize(*inputs[3:6]), *inputs[6:])


def qlinear_average(*inputs, channels_last=0):
    x = dequantize(*inputs[:3])
    axes = range(2 - channels_last, x.ndim - channels_last)
    return steps(x.mean(tuple(axes), keepdims=True), *inputs[3:])


def matmul_integer(a, b, a_zero=0, b_zero=0):
    return (dequantize(a, 1, a_zero, axis=-2) @ dequantize(b, 1, b_zero, axis=-1)).astype("int32")


ROUNDING = {
    "QuantizeLinear": steps,
    "DynamicQuantizeLinear": dynamic_steps,
    "QLinearConv": qlinear_conv,
    "QGemm": qgemm,
    "QLinearAdd": qlinear_add,
    "QLinearGlobalAveragePool": qlinear_average,
}
# ONNX's reference does the other operators. These it does slowly, or in float32.
OPERATORS = ROUNDING | {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DequantizeLinear": dequantize,
    "Erf": erf,
    "MatMulInteger": matmul_integer,
    "MaxPool": max_pool,
}


def as_operator(name: str, function: Callable) -> type[OpRun]:
    def _run(self, *inputs, **with_defaults):
        written = {a.name: helper.get_attribute_value(a) for a in self.onnx_node.attribute}
        result = function(*inputs, **written)
        return tuple(map(np.asarray, result if isinstance(result, tuple) else [result]))

    return type(name, (OpRun,), {"op_domain": "oracle", "_run": _run})


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype("float64") if array.dtype.kind == "f" else array


def exposing(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """The model with these tensors as further outputs."""
    model = deepcopy(model)
    outputs = {output.name for output in model.graph.output}
    model.graph.output.extend(
        helper.make_empty_tensor_value_info(name) for name in names if name not in outputs
    )
    return model


@dataclass(frozen=True)
class Layer:
    """A tensor as an engine computed it, and as float64 does from the same 8-bit inputs."""

    name: str
    found: np.ndarray
    exact: np.ndarray

    @property
    def is_rounded(self) -> bool:
        return self.found.dtype.kind in "iu"

    @property
    def error(self) -> float:
        """For integers, the steps beyond a half; for floats, a share of the largest value."""
        if self.found.shape != self.exact.shape:
            return np.inf
        worst = np.nan_to_num(np.abs(self.found - self.exact).max(initial=0), nan=np.inf)
        if self.is_rounded:
            return max(worst - 0.5, 0.0)
        return worst / (np.abs(self.exact).max(initial=0) or 1.0)


def worst_errors(layers: list[Layer]) -> tuple[float, float]:
    """The largest error of the 8-bit tensors, and that of the float ones."""
    return (
        max((layer.error for layer in layers if layer.is_rounded), default=0.0),
        max((layer.error for layer in layers if not layer.is_rounded), default=0.0),
    )


def faults(layers: list[Layer]) -> dict[str, float]:
    """The errors that float32's rounding does not explain, by tensor."""
    return {
        layer.name: layer.error
        for layer in layers
        if layer.error > (STEP_TOLERANCE if layer.is_rounded else FLOAT_TOLERANCE)
    }


class Oracle:
    """`cuts` are tensors that are judged, and then taken from the engine by the nodes after them.

    Every tensor that is rounded to 8 bits is a cut; more may be named. Give the engine `exposed`,
    which has them all as outputs.
    """

    def __init__(self, model: onnx.ModelProto, cuts: Iterable[str] = ()) -> None:
        rounding = [node for node in model.graph.node if node.op_type in ROUNDING]
        cuts = {*cuts, *(name for node in rounding for name in node.output)}
        outputs = {output.name for output in model.graph.output}
        in_order = [name for node in model.graph.node for name in node.output]
        if unknown := cuts.difference(in_order):
            raise ValueError(f"the model computes no tensor named {min(unknown)!r}")
        self._judged = {
            name: f"{name} (exact)" if name in cuts else name
            for name in in_order
            if name in cuts or name in outputs
        }
        self.exposed = exposing(model, self._judged)

        model = deepcopy(model)
        model.opset_import.append(helper.make_opsetid("oracle", 1))
        attributes = [attribute for node in model.graph.node for attribute in node.attribute]
        for tensor in [*model.graph.initializer, *(attribute.t for attribute in attributes)]:
            if tensor.data_type == TensorProto.FLOAT:
                wide = widened(numpy_helper.to_array(tensor))
                tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.DOUBLE
        for node in model.graph.node:
            if node.op_type in OPERATORS:
                node.domain = "oracle"
            if node.op_type == "DynamicQuantizeLinear":
                node.input.extend(node.output[1:])
            node.output[:] = [self._judged.get(name, name) for name in node.output]
        operators = [as_operator(*entry) for entry in OPERATORS.items()]
        self._evaluator = ReferenceEvaluator(model, new_ops=operators)

    def audit(self, feeds: Tensors, outputs: list[np.ndarray]) -> list[Layer]:
        """The cuts and the outputs in the graph's order, given an engine's outputs of `exposed`."""
        found = dict(zip((each.name for each in self.exposed.graph.output), outputs, strict=True))
        given = {name: found[name] for name, exact in self._judged.items() if exact != name}
        inputs = {name: widened(np.asarray(array)) for name, array in (feeds | given).items()}
        with np.errstate(all="ignore"):
            exact = self._evaluator.run(list(self._judged.values()), inputs)
        return [Layer(n, found[n], array) for n, array in zip(self._judged, exact, strict=True)]
