import shutil
import subprocess

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import loopwright as lw
from loopwright.vm import bytecode as bc
from loopwright.vm.executable.c_export import export_c
from loopwright.vm.model import Model
from tests.support import handmade_programs as made

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

PRELUDE = r"""
static void *slurp(const char *path, size_t bytes) {
    void *memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
    FILE *file = fopen(path, "rb");
    if (!file || fread(memory, 1, bytes, file) != bytes) exit(2);
    fclose(file);
    return memory;
}
"""

TWO_MODELS = r"""
int main(void) {
    first_model model;
    void *weights = slurp("first.weights", FIRST_WEIGHTS_BYTES);
    if (!first_open(&model, weights, FIRST_WEIGHTS_BYTES - 1, 2)) return 3;
    puts(model.error);
    if (first_open(&model, weights, FIRST_WEIGHTS_BYTES, 2)) return 4;
    int64_t x[3] = {1, -2, 3};
    first_tensor input = {x, 1, {3}}, outputs[FIRST_OUTPUTS];
    if (first_run(&model, &input, outputs)) puts(model.error);
    input.rank = 0;
    if (first_run(&model, &input, outputs)) puts(model.error);
    x[1] = 2, input.rank = 1;
    for (int turn = 0; turn < 3; turn++, input = outputs[0])
        if (first_run(&model, &input, outputs)) return 5;
    const int64_t *y = outputs[0].data, *z = outputs[1].data;
    printf("%d: %d %d\n", (int)outputs[0].shape[0], (int)y[2], (int)z[1]);
    first_close(&model);

    model_2nd_model other;
    void *more = slurp("2nd.weights", MODEL_2ND_WEIGHTS_BYTES);
    if (model_2nd_open(&other, more, MODEL_2ND_WEIGHTS_BYTES, 1)) return 6;
    model_2nd_tensor given = {x, 1, {2}}, same;
    for (int turn = 0; turn < 2; turn++)
        if (model_2nd_run(&other, &given, &same)) return 7;
    printf("%d\n", (int)((const int64_t *)same.data)[1]);
    model_2nd_close(&other);
    return 0;
}
"""

DENSE = r"""
int main(void) {
    dense_model model;
    void *weights = slurp("dense.weights", DENSE_WEIGHTS_BYTES);
    const float *x = slurp("x.bin", 700 * 64 * sizeof(float));
    if (dense_open(&model, weights, DENSE_WEIGHTS_BYTES, 2)) return 3;
    for (int64_t rows = 0; rows <= 700; rows = rows * 99 + 7) {
        dense_tensor input = {x, 2, {rows, 64}}, y;
        if (dense_run(&model, &input, &y)) return 4;
        fwrite(y.data, sizeof(float), (size_t)(y.shape[0] * y.shape[1]), stdout);
    }
    dense_close(&model);
    return 0;
}
"""


def run_c(folder, names, main):
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    (folder / "main.c").write_text(includes + PRELUDE + main)
    objects = [f"{name}.o" for name in names]
    command = ["cc", "-std=c11", "-O1", "-Wall", "-Wextra", "-Werror", "main.c", *objects]
    subprocess.run([*command, "-lm", "-pthread", "-o", "main"], cwd=folder, check=True, timeout=120)
    return subprocess.check_output([folder / "main"], cwd=folder, timeout=60)


@needs_cc
def test_two_models_link_into_one_program(tmp_path):
    paths = export_c(Model([made.quadruple()]), tmp_path / "first.o")
    assert [path.name for path in paths] == ["first.o", "first.h", "first.weights"]
    awkward = {'*/ "x"\n??/ é': made.VECTOR}
    export_c(Model([made.program(awkward, awkward, [bc.Return((made.r0,))])]), tmp_path / "2nd")
    assert run_c(tmp_path, ["first", "2nd"], TWO_MODELS).decode().splitlines() == [
        "these are not the weights that were exported with first.h",
        "element 1 is -2",
        "input 'x' must have rank 1, not 0",
        "3: 192 6",
        "2",
    ]


@needs_cc
def test_a_compiled_model_gives_the_same_outputs_without_python(tmp_path):
    source = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 17]> dense (float[n, 64] x) => (float[n, 48] y)'
        "{ z = MatMul(x, w)  y = Softmax(z) }"
    )
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((700, 64), np.float32), rng.standard_normal((64, 48), np.float32)
    source.graph.initializer.append(numpy_helper.from_array(w, "w"))
    model = lw.compile(source, records=False, threads=2)
    export_c(model, tmp_path / "dense")
    x.tofile(tmp_path / "x.bin")
    got = np.frombuffer(run_c(tmp_path, ["dense"], DENSE), np.float32).reshape(-1, 48)
    from_python = np.concatenate([model.run({"x": x[:rows]})[0] for rows in (0, 7, 700)])
    np.testing.assert_array_equal(got, from_python)
    powers = np.exp(x.astype(np.float64) @ w)
    np.testing.assert_allclose(got[7:], powers / powers.sum(1, keepdims=True), atol=1e-4)


DAMAGED = r"""
int main(void) {
    m_model model;
    char *weights = slurp("m.weights", M_WEIGHTS_BYTES);
    for (size_t place = 64; place < M_WEIGHTS_BYTES; place += 50021) {
        weights[place] ^= 0x80;
        if (!m_open(&model, weights, M_WEIGHTS_BYTES, 1)) return 3;
        weights[place] ^= 0x80;
    }
    puts(model.error);
    return m_open(&model, weights, M_WEIGHTS_BYTES, 1);
}
"""


@needs_cc
def test_damaged_weights_are_refused(tmp_path):
    constants = np.arange(3, dtype=np.int8), np.arange(2**17), np.arange(300_001)
    export_c(Model([made.program({}, {}, [bc.Return(())], constants=constants)]), tmp_path / "m")
    assert b"the weights are damaged" in run_c(tmp_path, ["m"], DAMAGED)


def test_what_cannot_be_exported_is_refused(tmp_path):
    with pytest.raises(lw.UnsupportedError, match="only tensors, not tree: Tree"):
        export_c(Model([made.mirror()]), tmp_path / "m")
    with pytest.raises(lw.UnsupportedError, match="saved executable"):
        export_c(lw.load(Model([made.quadruple()]).to_bytes()), tmp_path / "m")
    (tmp_path / "m.weights").mkdir()
    with pytest.raises(lw.InputError, match=r"m\.weights: it is a folder"):
        export_c(Model([made.quadruple()]), tmp_path / "m")
    assert [path.name for path in tmp_path.iterdir()] == ["m.weights"]
