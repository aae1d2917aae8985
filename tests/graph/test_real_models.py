"""Published and exported models agree with onnxruntime or with float64, untuned, at several sizes.

Models that are not published as ONNX are looked for in $LOOPWRIGHT_MODELS, or else in `models`;
`make models` makes them.
"""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import loopwright as lw
from benchmarks import zoo
from benchmarks.oracle import MAGNIFIED_TOLERANCE, Oracle, faults
from loopwright.frontend.onnx import import_model
from loopwright.graph import ir
from loopwright.graph.ir.traversal import nodes_in
from loopwright.graph.pipeline import prepare
from tests.support.peer import assert_close, session_of

pytestmark = pytest.mark.slow

EXPORTED = ("resnet18", "resnet50", "distilbert", "distilgpt2_kv")


def file_of(name):
    try:
        file = zoo.locate(name, Path(os.environ.get("LOOPWRIGHT_MODELS", "models")))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return file or pytest.skip(f"{name} is missing; `make models` makes it")


def feeds_of(name):
    entry = (zoo.ZOO | zoo.QUANTIZED)[name.removesuffix("_dynamo")]
    return [entry.feeds(*sizes) for sizes in entry.checked]


@pytest.mark.parametrize("name", ["minilm", *EXPORTED, *(f"{name}_dynamo" for name in EXPORTED)])
def test_agrees_to_a_ten_thousandth(name):
    file = file_of(name)
    model, peer = lw.compile(file, records=False), session_of(file, optimize=True)
    for feeds in feeds_of(name):
        assert_close(model.run(feeds), peer.run(None, feeds), 1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "minilm_quantized",
        "minilm_int8",
        "resnet18_int8",
        "resnet18_uint8",
        "mobilenetv2_int8",
        "mobilenetv2_uint8",
    ],
)
def test_every_8_bit_value_is_a_rounding_of_the_exact_one(name):
    oracle = Oracle(onnx.load(file := file_of(name)))
    model, exposed = (lw.compile(source, records=False) for source in (file, oracle.exposed))
    for feeds in feeds_of(name)[::8]:
        layers = oracle.audit(feeds, exposed.run(feeds))
        assert sum(layer.is_rounded for layer in layers) >= 30
        assert faults(layers) == {}
        # So the layers that were judged are those of the model as users compile it.
        np.testing.assert_array_equal(model.run(feeds)[0], layers[-1].found)


def test_each_stage_of_piper_agrees_with_float64():
    oracle = Oracle(onnx.load(file_of("piper")), zoo.ZOO["piper"].cuts)
    exposed = lw.compile(oracle.exposed, records=False)
    for feeds in feeds_of("piper"):
        assert faults(oracle.audit(feeds, exposed.run(feeds))) == {}


def test_the_whole_of_piper_agrees_with_float64():
    oracle, model = Oracle(onnx.load(file := file_of("piper"))), lw.compile(file, records=False)
    for feeds in feeds_of("piper"):
        (sound,) = oracle.audit(feeds, model.run(feeds))
        assert sound.error <= MAGNIFIED_TOLERANCE


def test_minilm_refuses_a_length_past_its_position_table():
    model = lw.compile(file_of("minilm"), records=False)
    with pytest.raises(lw.LoopwrightError, match="513"):
        model.run(zoo.sentence(1, 513))


@pytest.mark.parametrize("name", ["distilgpt2_kv", "distilgpt2_kv_dynamo"])
def test_fifty_greedy_tokens_from_an_empty_past(name):
    def generate(run):
        return zoo.greedy(run, [464, 3797, 3332], zoo.continuation(1, 1, 0))

    file = file_of(name)
    peer = session_of(file, optimize=True)
    assert generate(lw.compile(file, records=False).run) == generate(lambda f: peer.run(None, f))


def test_a_layer_of_minilm_is_seven_kernels():
    module = prepare(import_model(file_of("minilm")))
    calls = [node for node in nodes_in(module.main.body) if isinstance(node, ir.KernelCall)]
    anchors = Counter(call.kernel.name.split("_")[0] for call in calls[2:])  # after the inputs' two
    assert anchors == {"matmul": 4 * 6, "attention": 6, "normalize": 2 * 6}
