"""A model's metadata and attributes, and calls that choose their outputs."""

import pickle
from dataclasses import replace

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright import graph as g

METADATA = {"character": "a\nb\n字", "map": '{"bytes": 1}', "": ""}
PLAIN = "m (float[n] x, float[n] y) => (float[?] both, float[n] minus)"
BODY = "{ both = Concat <axis = 0> (x, y)  minus = Neg(x) }"
AXES = "m (float[n] x, int64[1] y) => (float[?, ?] both, float[n] minus)"


def proto_of(text):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    onnx.helper.set_model_props(proto, METADATA)
    return proto


def test_metadata_survives_the_cache_saving_and_pickling(tmp_path):
    onnx.save(proto_of(PLAIN + BODY), path := tmp_path / "m.onnx")
    first, cached = (lw.compile(path, records=False) for _ in range(2))
    first.metadata["character"] = "changed in this one object only"
    for model in (cached, lw.load(first.to_bytes()), pickle.loads(pickle.dumps(cached))):
        assert model.metadata == METADATA


def test_attributes_of_any_json_value_are_saved():
    attributes = {"plan": {"error": 1e-3, "sites": [["a", 8], None], "expr": {"map": True}}}
    module = replace(g.trace(lambda x: x + 1, g.TensorType((2,))), attributes=attributes)
    loaded = lw.load(lw.compile(module, records=False).to_bytes())
    assert (loaded.program.attributes, loaded.metadata) == (attributes, {})


def test_chosen_outputs_come_in_the_order_asked_for():
    model = lw.compile(proto_of(PLAIN + BODY), records=False)
    for y in ([3, 4], [3]):  # the second is served by another compile
        feeds = {"x": np.float32([1, 2]), "y": np.float32(y)}
        minus, both = model.run(feeds, outputs=["minus", "both"])
        assert (minus.tolist(), both.tolist()) == ([-1, -2], [1, 2, *y])
        assert len(model.run(feeds, outputs=["minus"])) == 1
    with pytest.raises(lw.InputError, match=r"no output 'minsu'.*'minus'"):
        model.run(feeds, outputs=["minsu"])
    with pytest.raises(lw.InputError, match="a list of names"):
        model.run(feeds, outputs="minus")


def test_a_model_that_is_compiled_when_called_has_both():
    model = lw.compile(proto_of(AXES + "{ both = Unsqueeze(x, y)  minus = Neg(x) }"), records=False)
    assert model.metadata == METADATA
    (both,) = model.run({"x": np.float32([1, 2]), "y": [1]}, outputs=["both"])
    assert both.tolist() == [[1], [2]]
