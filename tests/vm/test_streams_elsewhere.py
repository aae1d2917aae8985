"""Streams through the command line and the C export."""

import numpy as np
import onnx
import pytest

import loopwright as lw
from loopwright.cli import main
from loopwright.vm.executable.c_export import export_c
from tests.support.decoders import ByHand, grouped_decoder, recurrent_model, tokens
from tests.support.peer import assert_close, values
from tests.vm.test_export import needs_cc, run_c

TALK = r"""
static int64_t ones[400];
static const float *x;

static int step(talk_model *model, int64_t count, int64_t total) {
    talk_tensor inputs[TALK_INPUTS] = {{x, 3, {1, count, 24}}, {ones, 2, {1, total}}}, y;
    if (talk_run(model, inputs, &y)) return 1;
    fwrite(y.data, sizeof(float), (size_t)(count * 24), stdout);
    return 0;
}

int main(void) {
    talk_model model, twin;
    void *weights = slurp("talk.weights", TALK_WEIGHTS_BYTES);
    x = slurp("x.bin", 300 * 24 * sizeof(float));
    for (int i = 0; i < 400; i++) ones[i] = 1;
    if (talk_open(&model, weights, TALK_WEIGHTS_BYTES, 2)) return 3;
    if (talk_open(&twin, weights, TALK_WEIGHTS_BYTES, 1)) return 3;
    if (step(&model, 5, 5) || !step(&model, 1, 1) || !strstr(model.error, "holds 5")) return 4;
    if (step(&model, 300, 305) || talk_copy(&twin, &model) || talk_length(&twin) != 305) return 5;
    if (!talk_truncate(&model, 306) || talk_truncate(&model, 5) || step(&model, 1, 6)) return 6;
    talk_reset(&model);
    if (step(&twin, 1, 306) || step(&model, 2, 2)) return 7;
    talk_close(&model);
    talk_close(&twin);
    return 0;
}
"""

RECUR = r"""
int main(void) {
    cell_model model;
    void *weights = slurp("cell.weights", CELL_WEIGHTS_BYTES);
    if (cell_open(&model, weights, CELL_WEIGHTS_BYTES, 1)) return 3;
    cell_tensor x = {slurp("x.bin", 8 * sizeof(float)), 2, {2, 4}}, y;
    for (int turn = 0; turn < 3; turn++) {
        if (cell_run(&model, &x, &y)) return 4;
        fwrite(y.data, sizeof(float), 2, stdout);
    }
    if (cell_length(&model) != 3 || !cell_truncate(&model, 1)) return 5;
    cell_close(&model);
    return 0;
}
"""


@needs_cc
def test_a_c_program_carries_caches(tmp_path):
    source, x = grouped_decoder(), values((1, 300, 24))
    export_c(lw.compile(source, carry=True, records=False), tmp_path / "talk")
    x.tofile(tmp_path / "x.bin")

    def last_of(*counts):
        peer = ByHand(source)
        for held, count in zip(np.cumsum([0, *counts]), counts, strict=False):
            (y,) = peer.run(tokens(1, held, count) | {"x": x[:, :count]})
        return y.ravel()

    wanted = [last_of(*counts) for counts in ([5], [5, 300], [5, 1], [5, 300, 1], [2])]
    assert_close([np.frombuffer(run_c(tmp_path, ["talk"], TALK), "float32")], [np.hstack(wanted)])


@needs_cc
def test_a_c_program_carries_recurrent_state(tmp_path):
    source, pairs, x = recurrent_model(), {"state": "stateN"}, values((2, 4))
    export_c(lw.compile(source, carry=pairs, records=False), tmp_path / "cell")
    x.tofile(tmp_path / "x.bin")
    peer = ByHand(source, pairs)
    wanted = np.hstack([peer.run({"x": x})[0].ravel() for _ in range(3)])
    assert_close([np.frombuffer(run_c(tmp_path, ["cell"], RECUR), "float32")], [wanted])


@pytest.mark.parametrize(
    ("make", "pairs", "feeds"),
    [
        (recurrent_model, {"state": "stateN"}, lambda step: {"x": values((2, 4), seed=step)}),
        pytest.param(grouped_decoder, {}, lambda n: tokens(1, 2 * n, 2), marks=pytest.mark.slow),
    ],
)
def test_the_command_line_goes_on_from_saved_state(make, pairs, feeds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(source := make(), "model.onnx")
    named = [f"{name}={output}" for name, output in pairs.items()]
    assert main(["compile", "--carry", *named, "model.onnx", "--records", "none"]) == 0
    peer = ByHand(source, pairs)
    for step in range(3):
        np.savez("in.npz", **feeds(step))
        assert main(["run", "model.lwx", "in.npz", "-o", "out.npz", "--state", "state.npz"]) == 0
        assert_close([np.load("out.npz")["y"]], peer.run(feeds(step)))


def test_the_command_line_shows_how_to_name_pairs(tmp_path, capsys):
    onnx.save(recurrent_model(), path := tmp_path / "model.onnx")
    assert main(["compile", str(path), "--carry", "-o", str(tmp_path / "model.lwx")]) != 0
    assert "--carry state=stateN" in capsys.readouterr().err
