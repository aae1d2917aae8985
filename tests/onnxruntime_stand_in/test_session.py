"""A session of the stand-in behaves as one of the real onnxruntime does."""

import os
import threading
import warnings

import numpy as np
import onnx
import onnxruntime as real
import pytest
from numpy.testing import assert_allclose
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as raised

import loopwright as lw
import loopwright.onnxruntime as ort
from loopwright.records import open_records
from tests.support.peer import model_of, values

pytestmark = pytest.mark.filterwarnings("error::loopwright.onnxruntime.FallbackWarning")

X, W = values((3, 8)), values((8, 5))
FEED = {"x": X, "k": np.int64([1, 2, 3])}


def example():
    body = "h = MatMul(x, w) y = Mul(h, gain) z = Add(k, k) found = NonZero(k)"
    inputs = "float[n, 8] x, int64[?] k, float[1] gain"
    model = model_of(body, inputs, "y z found", w=W, gain=[2.0])
    model.doc_string, model.producer_name, model.model_version = "An example", "a test", 7
    helper.set_model_props(model, {"character": "a\n字\n"})
    return model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    onnx.save(example(), path := tmp_path_factory.mktemp("models") / "m.onnx")
    return path


@pytest.fixture
def both(path):
    return ort.InferenceSession(path), real.InferenceSession(path)


def assert_same(got, want):
    assert type(got) is list
    for ours, theirs in zip(got, want, strict=True):
        assert_allclose(ours, theirs, atol=1e-5, strict=True)


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes()])
def test_it_describes_the_model_alike(path, form):
    theirs = real.InferenceSession(form(path))
    for ours in (ort.InferenceSession(form(path)), ort.InferenceSession(form(path))):
        assert isinstance(ours, real.InferenceSession)
        assert ours.loopwright_model.kernels
        for ask in ("get_inputs", "get_outputs", "get_overridable_initializers"):
            told = [[(v.name, v.type, v.shape) for v in getattr(s, ask)()] for s in (ours, theirs)]
            assert told[0] == told[1]
        for name in (name for name in dir(real.ModelMetadata) if name[0] != "_"):
            assert getattr(ours.get_modelmeta(), name) == getattr(theirs.get_modelmeta(), name)
        assert ours.get_providers() == theirs.get_providers()
        assert ours.get_provider_options() == theirs.get_provider_options()
        assert (ours._model_path, ours._model_bytes) == (theirs._model_path, theirs._model_bytes)


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        (None, {}),
        ([], {"x": X.tolist()}),
        (["found", "y"], {"x": np.asfortranarray(X)}),
        (("z",), {"k": real.OrtValue.ortvalue_from_numpy(np.int64([4]))}),
        (None, {"gain": np.float32([5])}),
    ],
)
def test_runs_agree(both, names, changes):
    assert_same(*(session.run(names, FEED | changes) for session in both))


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (["nothing"], FEED),
        (None, {"x": X}),
        (None, FEED | {"other": X}),
        (None, FEED | {"x": X.astype("float64")}),
        (None, FEED | {"k": np.int32([1])}),
        (None, FEED | {"x": X[0]}),
        (None, FEED | {"x": X[:, :7]}),
    ],
)
def test_a_bad_call_raises_what_onnxruntime_does(both, names, feed):
    with pytest.raises((ValueError, raised.InvalidArgument)) as theirs:
        both[1].run(names, feed)
    with pytest.raises(theirs.type) as ours:
        both[0].run(names, feed)
    assert isinstance(ours.value, lw.InputError)


def test_a_bad_model_raises_onnxruntimes_error_and_no_warning(tmp_path):
    with pytest.raises(raised.NoSuchFile):
        ort.InferenceSession(tmp_path / "none.onnx")
    with pytest.raises(raised.InvalidProtobuf):
        ort.InferenceSession(b"not a model")
    with pytest.raises(TypeError):
        ort.InferenceSession(example())


def test_options(path, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.add_free_dimension_override_by_name("n", 3)
    session = ort.InferenceSession(path, options, ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.loopwright_model.threads == 1
    assert session.get_inputs()[0].shape == [3, 8]
    assert onnx.load(tmp_path / "optimised.onnx").graph.node
    (stop := ort.RunOptions()).terminate = True
    with pytest.raises(raised.Fail, match="terminate"):
        session.run(None, FEED, stop)


def test_ort_values_and_async_runs(both):
    ours, theirs = both
    want = theirs.run(None, FEED)
    wrapped = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    outputs = ours.run_with_ort_values(None, wrapped)
    assert all(isinstance(value, real.OrtValue) for value in outputs)
    assert_same([value.numpy() for value in outputs], want)
    calls, done = [], threading.Semaphore(0)
    for feed in (FEED, {}):
        ours.run_async(None, feed, lambda *call: calls.append(call) or done.release(), "mine")
        done.acquire()
    assert_same(calls[0][0], want)
    assert calls[0][1:] == ("mine", "")
    assert "missing input" in calls[1][2]


def test_bound_memory_is_read_and_written_at_each_run(both):
    results = []
    for session in both:
        x, y, binding = X.copy(), np.zeros((3, 5), "float32"), session.io_binding()
        z = ort.OrtValue.ortvalue_from_shape_and_type([3], np.int64)
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("k", FEED["k"])
        binding.bind_ortvalue_output("z", z)
        binding.bind_output("found")
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        first = binding.copy_outputs_to_cpu()
        x += 1
        session.run_with_iobinding(binding)
        results.append([*first, y, z.numpy(), *(value.numpy() for value in binding.get_outputs())])
    assert_same(*results)


def test_bound_memory_of_another_shape_is_left_alone(both):
    binding, y = both[0].io_binding(), np.zeros((2, 5), "float32")
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    with pytest.raises(raised.InvalidArgument, match=r"float32\[2, 5\]"):
        both[0].run_with_iobinding(binding)
    assert not y.any()
    with pytest.raises(lw.UnsupportedError, match="cuda"):
        binding.bind_output("z", "cuda")


def test_strings_maps_sequences_and_optionals_pass_through():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "ai.onnx.ml": 3]>
        pets (string[n] sound, seq(float[2]) rows, optional(float[2]) extra)
            => (string[n] label, seq(map(string, float)) scores, int64 count, bool given) {
            hot = ai.onnx.ml.OneHotEncoder <cats_strings = ["miaow", "woof"]> (sound)
            label, p = ai.onnx.ml.LinearClassifier <coefficients = [1.0, 0.0, 0.0, 1.0],
                intercepts = [0.0, 0.0], classlabels_strings = ["cat", "dog"]> (hot)
            scores = ai.onnx.ml.ZipMap <classlabels_strings = ["cat", "dog"]> (p)
            count = SequenceLength(rows)
            given = OptionalHasElement(extra)
        }""").SerializeToString()
    feed, told = {"sound": np.array(["woof", "miaow"]), "rows": [X[0, :2]] * 3}, []
    for session in (ort.InferenceSession(model), real.InferenceSession(model)):
        declared = [(v.type, v.shape) for v in (*session.get_inputs(), *session.get_outputs())]
        label, *others = session.run(None, feed)
        told.append((declared, label.tolist(), others))
    assert told[0] == told[1]


def one_warning(action, reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = action()
    (warning,) = caught
    assert warning.category is ort.FallbackWarning
    assert reason in str(warning.message)
    return result


def test_a_refused_model_runs_in_onnxruntime_with_one_warning():
    model = model_of('y = RegexFullMatch<pattern="a+">(x)', "string[n] x").SerializeToString()

    def use():
        session = ort.InferenceSession(model)
        assert session.loopwright_model is None
        assert session.get_inputs()[0].type == "tensor(string)"
        return [session.run(None, {"x": np.array([text], object)})[0][0] for text in ("aa", "b")]

    assert one_warning(use, "runs in onnxruntime") == [True, False]


def test_weights_from_the_options_are_not_ignored(path):
    options, weights = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(W * 3)
    options.add_initializer("w", weights)
    session = one_warning(lambda: ort.InferenceSession(path, options), "add_initializer")
    binding = session.io_binding()
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [X @ W * 6])


def test_a_refusal_during_a_call_falls_back_unless_the_file_has_changed(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise lw.UnsupportedError("this axis is refused")

    onnx.save(model_of("y = ReduceSum(x, axes)", "float[n, 8] x, int64[1] axes"), tmp_path / "m")
    monkeypatch.chdir(tmp_path)
    first, second = ort.InferenceSession("m"), ort.InferenceSession("m")
    monkeypatch.chdir(os.sep)
    monkeypatch.setattr("loopwright.api.compiling.prepare", lambda *a, **k: refuse())
    feed = {"x": X, "axes": np.int64([0])}
    outputs = one_warning(lambda: first.run(None, feed) + first.run(None, feed), "is refused")
    assert_same(outputs, [X.sum(0, keepdims=True)] * 2)
    onnx.save(example(), tmp_path / "m")
    with pytest.raises(raised.Fail, match="has changed"):
        second.run(None, feed)


@pytest.mark.slow
def test_tuning_takes_the_sizes_that_were_sent():
    data = model_of("y = MatMul(x, w)", "float[n, 8] x", w=W).SerializeToString()
    (options := ort.SessionOptions()).intra_op_num_threads = 1
    session = ort.InferenceSession(data, options)
    with ort.tuning(seconds=15) as results:
        for rows in (3, 3, 2):
            session.run(None, {"x": X[:rows]})
    assert sorted(sizes["n"] for sizes in results[0].dims) == [2, 3]
    with open_records() as store:
        assert store.bests()
    for tuned in (session, ort.InferenceSession(data, options)):
        assert [kernel.source for kernel in tuned.loopwright_model.kernels] == ["tuned"]
        assert_same(tuned.run(None, {"x": X}), [X @ W])
