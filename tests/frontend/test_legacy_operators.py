"""Operators that old exporters wrote give what onnxruntime gives for them."""

import numpy as np
import pytest

import loopwright as lw
from tests.frontend.test_fused_operators import listed
from tests.support.peer import assert_agrees, feeds_for, values

IMAGE = "float[n, 3, h, w] x"


def test_experimental_operators():
    calls = [
        "ImageScaler<scale = 0.5, bias = [1.0, -2.0, 3.0]>(x)",
        "Affine<alpha = 2.0, beta = -1.0>(x)",
        "Scale<scale = 3.0>(x)",
        "ParametricSoftplus<alpha = 2.0, beta = 90.0>(x)",
        "ScaledTanh<alpha = 2.0, beta = 0.3>(x)",
        "ThresholdedRelu(x)",
        "ThresholdedRelu<alpha = -0.3>(x)",
        "Crop<border = [1, 2, 0, 1]>(x)",
        "Crop<border = [2, 1, 0, 0], scale = [3, 2]>(x)",
        "DynamicSlice(x, starts, ends, axes)",
        "DynamicSlice(x, starts, ends)",
        "MemcpyToHost(x)",
    ]
    model = listed(calls, IMAGE, opset=8, starts=[1, -2], ends=[99, -1], axes=[3, 1])
    compiled = assert_agrees(model, feeds_for(model, n=2, h=5, w=6))
    with pytest.raises(lw.ShapeError, match="cannot take 2 elements from position 2 of 3"):
        compiled.run(feeds_for(model, n=1, h=5, w=3))


def test_mean_variance_normalization_before_it_had_axes():
    flags = [f"across_channels = {a}, normalize_variance = {n}" for a in (0, 1) for n in (0, 1)]
    calls = [f"MeanVarianceNormalization<{given}>(x)" for given in flags]
    assert_agrees(listed(calls, "float[2, 3, 4, 5] x", opset=8))


@pytest.mark.slow
def test_stand_ins_for_operators_that_the_standard_lacked():
    calls = [
        "ms.Trilu<upper = 0>(x, one)",
        'ms.GridSample<padding_mode = "border">(x, grid)',
        "ms.GatherND(x, places)",
        'ms.Pad<mode = "reflect">(x, pads)',
        "ms.Pad(x, pads, fill)",
        "ms.ExpandDims(x, axis)",
        "ms.Range(one, nine)",
        "ms.MatMulInteger16(short, short)",
        "ms.ConvTransposeWithDynamicPads<strides = [2, 1]>(x, w, margins)",
        "ms.CDist(a, b)",
        'ms.CDist<metric = "euclidean">(a, b)',
    ]
    constants = {"one": 1, "nine": 9, "places": np.int32([[1, 2], [0, 1]]), "axis": np.int32(-2)}
    constants |= {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "fill": [1.5], "margins": [1, 0, 0, 1]}
    others = "float[2, 3, 4, 2] grid, int16[2, 2] short, float[5, 3] a, float[4, 3] b"
    inputs = f"float[2, 3, 4, 5] x, {others}"
    assert_agrees(listed(calls, inputs, opset=9, w=values((3, 2, 2, 3)), **constants))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_crop_and_resize(mode):
    call = f'ms.CropAndResize<mode = "{mode}", extrapolation_value = 7.0>(x, boxes, owners, size)'
    model = listed([call], f"{IMAGE}, float[k, 4] boxes, int32[k] owners, int32[2] size")
    boxes = np.float32([[0, 0, 1, 1], [0.1, 0.23, 0.77, 0.9], [0.9, -0.3, 0.2, 1.4]])
    feeds = {"x": values((2, 3, 8, 7)), "boxes": boxes, "owners": np.int32([1, 0, 1])}
    assert_agrees(model, *(feeds | {"size": np.int32(size)} for size in ([4, 6], [1, 8])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("ImageScaler<bias = [1.0, 2.0]>(x)", lw.ShapeError, "expected 3 values"),
        ("Crop<border = [1, 1]>(x)", lw.InputError, "4 borders"),
        ("ScaledTanh<alpha = 1.0>(x)", lw.InputError, "'beta' is missing"),
    ],
)
def test_malformed_nodes(call, error, message):
    with pytest.raises(error, match=message):
        lw.compile(listed([call], IMAGE, opset=8), records=False)
