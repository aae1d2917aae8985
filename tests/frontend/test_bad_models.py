"""A model that cannot be imported gets one clear error."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import loopwright as lw
from loopwright.frontend.onnx import import_model
from tests.support.graph.reference import Reference
from tests.support.onnx.models import parse

SOUND = """
g (float[n, 4] x) => (float[n, 2] y) <float[4] w = {1, 2, 3, 4}, int64[3] to = {0, 2, -1}> {
    [scale] a = Mul(x, w)
    b = Reshape(a, to)
    c = Transpose <perm = [0, 2, 1]> (b)
    d = Elu <alpha = 0.5> (c)
    y = ReduceMax <axes = [1], keepdims = 0> (d)
}"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[one] a = Add(x, y) [two] y = Relu(a)", r"cycle: node '(one|two)'"),
        ("[one] y = Add(x, ghost)", "node 'one' .* reads 'ghost'"),
        ("a = Relu(x)", "nothing produces the output 'y'"),
        ("[one] y = Relu(x) [two] y = Abs(x)", "'y' is produced twice: by node 'one'"),
        ("[one] x = Relu(f) y = Abs(x)", "node 'one' .* writes 'x'"),
        ("[one] y = Add(x, i)", r"node 'one' \(Add\): input 1 \(B\) is int64, but must be float32"),
        ("[one] y = Sqrt(i)", "node 'one' .* is int64, but the operator takes float16"),
        ("[one] y = Add(x, f)", r"node 'one' .* \(2, 3\) and \(4,\)"),
        ("[one] y = Add(x)", r"node 'one' .* input 1 \(B\) is missing"),
        ("[one] y = Relu(x, x)", "node 'one' .* 2 inputs"),
        ("[one] y = Concat(x, x)", "node 'one' .* attribute 'axis' is missing"),
        ("[one] y = Concat <axis = 2> (x, x)", "node 'one' .* axis 2 is out of range"),
        ("[one] y = Concat <axis = 0.5> (x, x)", "node 'one' .* 'axis' has type float"),
        ("[one] y = Elu <alfa = 0.5> (x)", "node 'one' .* did you mean 'alpha'"),
        ("[one] y = Transpose <perm = [0, 0]> (x)", "node 'one' .* one axis twice"),
        ("[one] y = Cast <to = 99> (x)", "node 'one' .* 99 is not an ONNX element type"),
        ("[one] y = Cast <to = 7> (x)", "output 'y' is float32, but 'one' makes int64"),
        ("s = Constant <value_ints = [4, -1]> () [one] y = Reshape(x, s)", "'one' .* reshape"),
    ],
)
def test_an_ill_formed_node_is_named(body, message):
    model = parse(f"g (float[2, 3] x, float[4] f, int64[3] i) => (float[] y) {{ {body} }}")
    with pytest.raises(lw.InputError, match=message):
        import_model(model)


def test_one_error_lists_every_missing_operator():
    model = parse("""
    g (float[2] x, bool c) => (float[2] y) {
        a = local.Mystery(x)
        b = local.Wrapper(a)
        y = If(c) <then_branch = t () => (float[2] r) { r = Invented(b) },
                   else_branch = e () => (float[2] r) { r = local.Mystery(b) }>
    }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Wrapper (p) => (q) { q = local.Hidden(p) }""")
    with pytest.raises(lw.UnsupportedError) as caught:
        import_model(model)
    text = str(caught.value)
    assert all(name in text for name in ("local.Mystery", "1 more", "local.Hidden", "Invented"))
    assert "Wrapper" not in text


@pytest.mark.parametrize("opset", [6, 1000])
def test_an_opset_in_which_an_operator_may_mean_something_else_is_refused(opset):
    with pytest.raises(lw.UnsupportedError, match=f"Add of opset {opset}"):
        import_model(parse("g (float[2] x) => (float[2] y) { y = Add(x, x) }", opset))


@pytest.mark.parametrize("kind", ["bfloat16", "complex64"])
def test_an_unsupported_element_type_is_named(kind):
    with pytest.raises(lw.UnsupportedError, match=f"input 'x': element type {kind}"):
        import_model(parse(f"g ({kind}[2] x) => ({kind}[2] y) {{ y = Identity(x) }}"))


def test_a_function_that_calls_itself_is_refused():
    model = parse("""
    g (float[2] x) => (float[2] y) { y = local.Again(x) }
    <domain: "local", opset_import: ["local": 1]> Again (p) => (q) { q = local.Again(p) }""")
    with pytest.raises(lw.InputError, match="calls itself"):
        import_model(model)


def test_a_truncated_file_is_named_wherever_it_ends(tmp_path):
    model, path = parse(SOUND), tmp_path / "cut.onnx"
    del model.opset_import[1]
    data = model.SerializeToString()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(lw.InputError, match=r"cut\.onnx"):
            import_model(path)


def test_a_missing_file_a_folder_and_a_pointer_are_named(tmp_path):
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, message in (("gone.onnx", "gone.onnx"), ("", "cannot read"), ("pointer.onnx", "LFS")):
        with pytest.raises(lw.InputError, match=message):
            import_model(tmp_path / name)


def test_damaged_bytes_import_or_are_refused_but_never_crash():
    data, rng = parse(SOUND, 13).SerializeToString(), random.Random(0)
    import_model(data)
    for _ in range(500):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice([0, 1, 2, 7, 255, rng.randrange(256)])
        with contextlib.suppress(lw.LoopwrightError):
            import_model(bytes(damaged))


def test_an_initializer_with_too_little_data_is_named():
    model = parse(SOUND, 13)
    del model.graph.initializer[0].float_data[-1]
    with pytest.raises(lw.InputError, match=r"node 'scale' .* tensor 'w' does not hold"):
        import_model(model)


WEIGHTS = np.arange(100, dtype="float32")


def save_with_data_in(folder, location):
    weights = numpy_helper.from_array(WEIGHTS, "w")
    onnx.external_data_helper.set_external_data(weights, location, offset=8)
    weights.ClearField("raw_data")
    model = parse("g (float[100] x) => (float[100] y) { y = Add(x, w) }")
    model.graph.initializer.append(weights)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model" / "parts").mkdir(parents=True)
    for name in ("outside.bin", "model/parts/inside.bin"):
        (tmp_path / name).write_bytes(bytes(8) + WEIGHTS.tobytes())
    (tmp_path / "model" / "short.bin").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "outside.bin")
    return tmp_path / "model"


def test_external_data_is_read_from_the_models_folder(folder):
    path = save_with_data_in(folder, "parts/inside.bin")
    for module in (import_model(path), import_model(path.read_bytes(), folder=folder)):
        np.testing.assert_array_equal(Reference(module)(WEIGHTS)[0], 2 * WEIGHTS)


def test_a_download_cache_may_link_the_model_and_its_data_to_one_store(folder):
    save_with_data_in(folder, "link.bin").rename(folder.parent / "blob")
    (folder / "model.onnx").symlink_to(folder.parent / "blob")
    model = lw.compile(folder / "model.onnx", records=False)
    np.testing.assert_array_equal(model.run([WEIGHTS])[0], 2 * WEIGHTS)


@pytest.mark.parametrize(
    ("location", "reason"),
    [
        ("../outside.bin", "outside"),
        ("{parent}/outside.bin", "outside"),
        ("link.bin", "outside"),
        ("gone.bin", "missing"),
        ("parts", "missing"),
        ("short.bin", "truncated"),
    ],
)
def test_external_data_that_cannot_be_used_is_named(folder, location, reason):
    location = location.format(parent=folder.parent)
    with pytest.raises(lw.InputError, match=f"tensor 'w' .*{location}', which .*{reason}"):
        import_model(save_with_data_in(folder, location))


def test_a_model_without_a_folder_reads_no_file(folder, monkeypatch):
    monkeypatch.chdir(folder)
    model = onnx.load(save_with_data_in(folder, "parts/inside.bin"), load_external_data=False)
    constant = helper.make_node("Constant", [], ["w"], value=model.graph.initializer[0])
    with pytest.raises(lw.InputError, match="not read from a folder"):
        import_model(model)
    del model.graph.initializer[:]
    model.graph.node.append(constant)
    with pytest.raises(lw.InputError, match="not read from a folder"):
        import_model(model.SerializeToString())


def test_a_misspelt_operator_gets_the_nearest_name():
    with pytest.raises(lw.UnsupportedError, match="did you mean 'Relu'"):
        lw.compile(parse("g (float[2] x) => (float[2] y) { y = Rellu(x) }"), records=False)


def test_a_compiled_file_is_not_taken_for_a_damaged_model(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Identity(x) }")
    lw.compile(model, records=False).save(tmp_path / "model.lwx")
    with pytest.raises(lw.InputError, match="compiled already"):
        lw.compile((tmp_path / "model.lwx").read_bytes(), records=False)
