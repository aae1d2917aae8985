import errno
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright.runtime import buffers
from loopwright.runtime.values import DataValue
from loopwright.target import host_target, resolve_target
from loopwright.vm import bytecode as bc
from loopwright.vm.model import Model
from tests.support import handmade_programs as made


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.lwx"
    Model([made.quadruple()]).save(path)
    return path


def constant_for(target, values):
    code = [bc.View(made.r0, bc.Constant(0), "int64", (len(values),)), bc.Return((made.r0,))]
    program = made.program({}, {"y": made.VECTOR}, code, kernels=(), constants=(np.array(values),))
    return replace(program, target=target)


def foreign_target():
    is_x86 = host_target().architecture == "x86_64"
    return resolve_target("cpu:neoverse-n1" if is_x86 else "cpu:x86-64-v3")


@pytest.mark.parametrize(
    ("make", "feeds"),
    [
        (made.quadruple, {"x": [1, 2]}),
        (made.accumulator, {"x": 3}),
        (lambda: made.countdown(tail=True), {"steps": 3}),
        (made.mirror, {"tree": DataValue("Leaf", ([4],))}),
    ],
)
def test_a_model_survives_saving(make, feeds, tmp_path):
    model = Model([make()])
    expected = repr(model.run(feeds))
    model.save(tmp_path / "m.lwx")
    data = (tmp_path / "m.lwx").read_bytes()
    for loaded in (lw.load(tmp_path / "m.lwx"), lw.load(data), pickle.loads(pickle.dumps(model))):
        assert repr(loaded.run(feeds)) == expected
        assert str(loaded) == str(model)
        assert loaded.to_bytes() == data
        assert loaded.kernels[0].notes == {"a": "b"}


def test_the_listing_shows_every_part():
    assert str(made.quadruple()).splitlines()[1:] == [
        "input x: int64[n]",
        "output y: int64[n]",
        "output z: int64[2]",
        "constant c0: int64[3] = [1, 2, 3]",
        "kernel k0: double  ; default key",
        "",
        "function main(%0):",
        "    n = size %0, 0",
        "    guard n < 1000000  ; else 'x has {} elements, {} too many' with n, n - 999999",
        "    %1 = arena uint8[n * 8 + 64]",
        "    invoke k0(%0, %1[64:]; n)  ; double",
        "    %2 = alloc int64[n]",
        "    invoke k0(%1[64:], %2; n)  ; double",
        "    %3 = alloc int64[2]",
        "    invoke k0(c0[8:], %3; 2)  ; double",
        "    return %2, %3",
        "",
        "memory plan:",
        "  main: arenas 1, other allocations 2",
        "    %1 = arena uint8[n * 8 + 64]",
        "      at 64",
    ]


def test_weights_are_read_only_and_aligned(saved):
    (weights,) = lw.load(saved).program.constants
    assert not weights.flags.writeable and buffers.address(weights) % 64 == 0


def test_weights_of_several_blocks_are_written_exactly(tmp_path):
    model = Model([constant_for(host_target(), np.arange(600_001))])
    model.save(tmp_path / "m.lwx")
    assert (tmp_path / "m.lwx").read_bytes() == model.to_bytes()


def test_the_executable_of_the_first_release_still_runs():
    path = Path(__file__).parent / "released" / "0.1.0.lwx"
    if sys.platform != "linux":
        pytest.skip("its code is for x86-64 and AArch64 Linux")
    model = lw.load(path)
    x = np.linspace(-1, 1, 5 * 8, dtype=np.float32).reshape(5, 8)
    w, expected = np.cos(np.arange(64)).reshape(8, 8), x
    for _ in range(3):
        expected = np.tanh(expected @ w)
    np.testing.assert_allclose(model.run({"steps": 3, "x": x})[0], expected, atol=1e-5)
    assert "invoke" in str(model) and model.kernels[0].source == "default"


def test_an_executable_of_format_2_still_runs():
    if sys.platform != "linux":
        pytest.skip("its code is for x86-64 and AArch64 Linux")
    model = lw.load(Path(__file__).parent / "released" / "format-2.lwx")
    labels, scores = model.run({"sound": ["woof", "moo"]})
    assert (model.metadata, labels.tolist()) == ({"author": "Loopwright"}, ["dog", "cat"])
    assert scores == [{"cat": 0.125, "dog": 0.875}, {"cat": 0.75, "dog": 0.25}]


def test_another_process_makes_the_same_bytes_and_loads_lightly(saved):
    script = f"""
import sys, loopwright as lw
model = lw.load({str(saved)!r})
assert model.run({{"x": [3]}})[0] == 12
heavy = {{"onnx", "xgboost", "sklearn", "sqlalchemy", "fastapi"}} & set(sys.modules)
assert not heavy, heavy
from tests.support.handmade_programs import quadruple
assert type(model)([quadruple()]).to_bytes() == open({str(saved)!r}, "rb").read()
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "7"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)


def test_damage_anywhere_is_refused(saved, tmp_path):
    data = saved.read_bytes()
    for place in [*range(64), *range(64, len(data), 97), len(data) - 1]:
        flipped = data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]
        for damaged in (flipped, data[:place]):
            with pytest.raises(lw.LoopwrightError):
                lw.load(damaged)
    (tmp_path / "short.lwx").write_bytes(data[:-1])
    with pytest.raises(lw.InputError, match=rf"short.lwx is damaged: it has {len(data) - 1} bytes"):
        lw.load(tmp_path / "short.lwx")


def test_what_is_not_an_executable_is_named(saved, tmp_path):
    (tmp_path / "m.onnx").write_bytes(b"\x08\x07")
    data = saved.read_bytes()
    for source, message in [
        (tmp_path / "m.onnx", "m.onnx is not a Loopwright executable; give an ONNX model to"),
        (tmp_path / "absent.lwx", "absent.lwx: No such file"),
        (tmp_path, "Is a directory"),
        (7, "expected the path of a file"),
        (data[:8] + b"\x09" + data[9:], "has format 9"),
    ]:
        with pytest.raises(lw.LoopwrightError, match=message):
            lw.load(source)
    with pytest.raises(lw.InputError, match="memory_limit must be"):
        lw.load(saved, memory_limit="1G")


def test_loading_picks_the_best_target_that_runs_and_stores_equal_weights_once():
    host = host_target()
    basic = resolve_target("cpu:x86-64" if host.architecture == "x86_64" else "cpu:armv8-a")
    weights = list(range(50_000))
    targets = [foreign_target(), basic, host, foreign_target()]
    data = Model([constant_for(target, weights) for target in targets]).to_bytes()
    model = lw.load(data)
    assert (model.target, model.targets) == (host, targets)
    assert model.run({})[0].tolist() == weights
    assert len(data) < 1.5 * 8 * len(weights)


def test_code_for_another_machine_is_built_but_never_run(monkeypatch, saved):
    model = Model([constant_for(foreign_target(), [1])])
    for attempt in (lambda: model.run({}), lambda: lw.load(model.to_bytes())):
        with pytest.raises(lw.UnsupportedError, match="but this machine is"):
            attempt()
    lacking = host_target().features[-1]
    features = frozenset(host_target().features[:-1])
    monkeypatch.setattr("loopwright.runtime.library.host_features", lambda: features)
    with pytest.raises(lw.UnsupportedError, match=f"lacks: {lacking}"):
        lw.load(saved)


def test_saving_over_a_loaded_file_does_not_disturb_it(tmp_path):
    path = tmp_path / "m.lwx"
    Model([constant_for(host_target(), [1, 2])]).save(path)
    old = lw.load(path)
    old.save(path)
    Model([constant_for(host_target(), [3, 4])]).save(path)
    assert (old.run({})[0].tolist(), lw.load(path).run({})[0].tolist()) == ([1, 2], [3, 4])


def test_a_failed_save_leaves_the_old_file_and_nothing_else(saved, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model, path = lw.load(saved), tmp_path / "m.lwx"
    path.write_bytes(b"old")
    with pytest.raises(lw.InputError, match="there is no folder"):
        model.save(tmp_path / "absent" / "m.lwx")
    with pytest.raises(lw.InputError, match="it is a folder"):
        model.save(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(lw.ResourceError, match=r"m\.lwx: No space left"):
        model.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
