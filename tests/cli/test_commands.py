"""The command line, as a user types it."""

import contextlib
import errno
import io
import json
import os
import pty
import re
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import rich.console

import loopwright as lw
from loopwright.cli import main
from loopwright.cli.options import read_arrays
from loopwright.cli.output import rich_table
from loopwright.records import open_records
from loopwright.target import host_target
from tests.support.peer import model_of, values
from tests.support.records import AVX2, KEY, NEON, file_of, record

COMMAND = [sys.executable, "-m", "loopwright"]
W, X = values((32, 24)), values((5, 32))


class Done(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder that has model.onnx and inputs.npz, and checks its status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOOPWRIGHT_THREADS", "1")
    body = "product = MatMul(x, w)  file = Relu(product)  y = Softmax(file)"
    onnx.save(model_of(body, "float[rows, 32] x", "file y", w=W), "model.onnx")
    np.savez("inputs.npz", x=X)

    def command(line, status=0):
        found = main(line.split())
        done = Done(*capsys.readouterr())
        assert found == status, done.err[-1000:]
        assert "\x1b" not in done.out + done.err
        return done

    return command


def test_no_help_imports_anything_heavy():
    commands = ["tune", "compile", "run", "bench", "explain", "target", "serve", "worker"]
    about_records = ["list", "best", "origins", "export", "import", "delete", "prune"]
    lines = ["", "records", *commands, *(f"records {name}" for name in about_records)]
    code = f"""
import sys, loopwright.cli as cli
for line in {lines}:
    assert cli.main([*line.split(), "--help"]) == 0
print("Modules:", *sys.modules)
"""
    printed, modules = subprocess.check_output([sys.executable, "-c", code]).split(b"Modules:")
    _, _, *pages = printed.decode().split("Usage: loopwright ")[1:]
    assert ["--json" in page for page in pages] == [True] * (len(lines) - 2)
    heavy = {"numpy", "rich", "llvmlite", "onnx", "sqlalchemy", "httpx", "fastapi", "pydantic"}
    assert not heavy & set(modules.decode().split())


def test_tune_compile_run_and_explain_a_model(run, tmp_path):
    assert "no record" in run("compile model.onnx --require tuned", status=2).err
    tuned = run("tune model.onnx --trials 6 --dim rows=4,16 --records r.db")
    assert "One run at rows=16: " in tuned.out
    assert " before, " in tuned.out
    compiled = run("compile model.onnx --records r.db --require tuned --json").json
    assert compiled["files"] == ["model.lwx"]
    run("run model.lwx inputs.npz -o outputs.npz")
    with np.load("outputs.npz") as outputs:
        assert list(outputs) == ["file", "y"]
        np.testing.assert_allclose(outputs["file"], (X @ W).clip(0), atol=1e-4)

    found = run("explain model.lwx --dim rows=16 --json").json
    assert {k["workload_key"] for k in found["kernels"]} == {
        k["workload_key"] for k in compiled["kernels"]
    }
    assert {k["source"] for k in found["kernels"]} == {"tuned"}
    assert sum(k["share"] for k in found["kernels"]) == pytest.approx(1)
    matmul = max(found["kernels"], key=lambda k: k["flops"])
    assert 2 * 16 * 32 * 24 <= matmul["flops"] < 3 * 16 * 32 * 24
    assert "needs multi-level tiling" in matmul["access"]
    by_key = run(f"explain {matmul['workload_key'][:8]} --records r.db --show schedule,asm").out
    assert "tuned" in by_key
    assert matmul["schedule"].splitlines()[-1] in by_key
    assert "Assembly of" in by_key


def test_tune_an_operator(run):
    result = run("tune matmul m=16 n=16 k=16 --trials 3 --json").json
    (kernel,) = result["kernels"]
    assert result["trials"] == 3
    best = run(f"records best {kernel['workload_key']} --json").json
    assert best["target"] == host_target().name
    assert "for " in best["loops"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value[:1] for name, value in attributes if name in ("href", "src")}

    def handle_data(self, data):
        self.text += data


def test_the_page_is_whole_and_names_stay_text(run, tmp_path):
    name = "<script>\x1b[2J</script>"
    x = lw.placeholder((lw.dim(name), 8), name=name)
    dag = lw.ComputeDAG([x, lw.compute(x.shape, lambda i, j: x[i, j] * 2, name="<b>")])
    (tmp_path / "dag.json").write_text(dag.to_json())
    run("explain dag.json --html page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert {"svg", "circle", "table"} <= page.tags
    assert not page.tags & {"script", "b", "link", "img"}
    assert page.links == {"#"}
    assert all(words in page.text for words in (name, "Loop nest", "define ", "Assembly"))


def test_another_target_is_explained_without_running(run):
    other = "cpu:neoverse-n1" if host_target().architecture == "x86_64" else "cpu:znver3"
    for what in ("model.onnx", "dense m=8 n=32 k=32"):
        found = run(f"explain {what} --target {other} --show asm --html page.html --json").json
        assert (found["seconds"], found["roofline"]) == (None, None)
        assert any("fmla" in k["asm"] or "fmadd" in k["asm"] for k in found["kernels"])


def test_a_gpus_kernels_are_shown_as_ptx_and_its_hosts_as_assembly(run):
    model = model_of("y = Relu(x)  z = Pow(d, d)", "float[n] x, double[n] d", "y z")
    onnx.save(model, "both.onnx")
    found = run("explain both.onnx --target cuda:sm_90 --show asm --json").json
    assert {k["name"]: ".entry" in k["asm"] for k in found["kernels"]} == {
        "relu": True,
        "power": False,
    }


def test_a_level_that_this_machine_can_run_is_timed(run):
    basic = "cpu:x86-64" if host_target().architecture == "x86_64" else "cpu:armv8-a"
    assert run(f"explain softmax m=2 n=4 --target {basic} --json").json["seconds"] > 0


def test_a_model_that_is_compiled_when_called_is_explained_for_its_inputs(run):
    onnx.save(model_of("y = ReduceSum(x, axes)", "float[5, 32] x, int64[1] axes"), "sum.onnx")
    np.savez("sum.npz", x=X, axes=[1])
    assert run("explain sum.onnx --inputs sum.npz --json").json["kernels"][0]["calls"] == 1


def test_compile_for_c_and_for_several_targets(run, tmp_path):
    run("compile model.onnx --emit c -o net")
    assert {path.suffix for path in tmp_path.glob("net.*")} == {".o", ".h", ".weights"}
    run("compile model.onnx --target cpu:x86-64 --target cpu:armv8-a -o both")
    assert len(lw.load("both").targets) == 2
    assert run("run both inputs.npz --json").json["outputs"][0]["shape"] == [5, 24]


def test_bench_agrees_with_onnxruntime(run):
    found = run("bench model.onnx --against onnxruntime --dim rows=1,7 --seconds 0 --json").json
    assert [case["dims"] for case in found["cases"]] == [{"rows": 1}, {"rows": 7}]
    for case in found["cases"]:
        assert case["error"]["loopwright"] < 1e-5
        assert set(case["seconds"]) == {"loopwright", "onnxruntime"}


def test_records_are_imported_listed_exported_and_removed(run, tmp_path):
    lines = file_of(record(3), record(1), record(None), record(2, target=NEON)).getvalue()
    (tmp_path / "in.jsonl").write_bytes(lines)
    assert "Added 4 records" in run("records import in.jsonl --origin mail").out
    assert run("records import in.jsonl --json").json["duplicates"] == 4
    assert run("records origins --json").json == {"mail": 4}
    assert run("records list").out.count(KEY) == 2
    assert len(run(f"records list {KEY} --json").json) == 4
    assert f"1 ms on {AVX2}" in run(f"records best {KEY[:6]} --target {AVX2} --dim m=16").out
    assert NEON in run(f"records best {KEY} --target cpu:x86-64", status=1).err
    run("records export out.jsonl")
    assert (tmp_path / "out.jsonl").read_bytes() == lines
    assert len(run("records export - --best").out.splitlines()) == 2
    assert run("records prune --json").json == {"deleted": 2}
    assert run(f"records delete --target {NEON} --json").json == {"deleted": 1}
    assert "the database itself" in run(f"records export {os.environ['LOOPWRIGHT_RECORDS']}", 2).err
    assert len(run("records list --json").json) == 1


def test_target(run):
    assert run("target --json").json["name"] == host_target().name
    assert run("target cpu:skylake-avx512 --json").json["vector_registers"] == 32
    assert {"cpu:znver3", "cuda:sm_90"} <= set(run("target --list").out.split())
    assert run("target cpu:native").out == run("target cpu").out
    assert run("--version").out == f"loopwright {lw.__version__}\n"


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("tune matmull m=1", 2, "did you mean 'matmul'"),
        ("tune matmul m=8 n=8", 2, "needs a size for k"),
        ("tune matmul 8", 2, "NAME=VALUE"),
        ("tune missing.onnx", 2, "missing.onnx"),
        ("tune model.onnx rows=4", 2, "--dim NAME=SIZE"),
        ("tune model.onnx --dim row=4", 2, "did you mean 'rows'"),
        ("tune model.onnx --dim rows=4,x", 2, "whole numbers"),
        ("tune model.onnx --secnds 4", 2, "--seconds"),
        ("compile model.onnx --records missing.db", 2, "no records at"),
        ("compile model.onnx -o model.onnx", 2, "would overwrite"),
        ("compile model.onnx -o missing/model.lwx", 2, "no folder"),
        ("compile model.onnx --target cpu:znver33", 2, "did you mean 'cpu:znver3'"),
        ("compile inputs.npz", 2, "inputs.npz"),
        ("run missing.lwx inputs.npz", 2, "missing.lwx"),
        ("run model.onnx model.onnx", 2, "not an .npz file"),
        ("run model.onnx inputs.npz --memory-limit 1", 4, "limit"),
        ("bench model.onnx --against onnxruntme", 2, "did you mean 'onnxruntime'"),
        ("explain model.onnx --dim rows=1,2", 2, "one size"),
        ("explain 0123456789abcdef01234567", 2, "no workload"),
        ("records import model.onnx", 2, "line 1"),
        ("records delete", 2, "which records"),
        ("records list --records mysql://host/records", 3, "SQLite, PostgreSQL"),
    ],
)
def test_a_mistake_gets_its_cause_and_status(run, line, status, cause):
    done = run(line, status)
    assert cause in done.err
    assert not done.out
    assert "Traceback" not in done.err


def test_errors_are_json_too_and_bugs_are_told_apart(run, monkeypatch):
    assert run("target cpu:none --json", status=2).json["error"] == "InputError"
    assert "--seconds" in run("tune model.onnx --secnds 1 --json", status=2).json["message"]
    assert run("worker --records none --json", status=2).json["error"] == "InputError"
    monkeypatch.setattr(lw, "compile", lambda *_, **__: 1 / 0)
    assert "a bug in Loopwright" in run("compile model.onnx", status=70).err


@pytest.mark.parametrize(
    "line",
    [
        "compile model.onnx --records none -o out/old",
        "compile model.onnx --records none --emit c -o out/old",
        "run model.onnx inputs.npz --records none -o out/old",
        "explain model.onnx --records none --target cpu:apple-m4@arm64-apple-ios --html out/old",
        "records export out/old",
    ],
)
def test_a_full_disk_leaves_the_old_file_and_no_other(run, tmp_path, monkeypatch, line):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "out").mkdir()
    (old := tmp_path / "out/old").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert re.search(r"cannot write out/old\S*: No space left", run(line, status=4).err)
    assert (list(old.parent.iterdir()), old.read_text()) == ([old], "old")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_output_that_cannot_be_written_is_no_bug():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, "--version"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 4
    assert done.stderr == b"error: cannot write the output: No space left on device\n"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_file_is_refused_or_read_right(tmp_path, save):
    save(path := tmp_path / "x.npz", x=np.arange(3))
    data = path.read_bytes()
    for place in range(len(data)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        with contextlib.suppress(lw.InputError):
            assert all(array.tolist() == [0, 1, 2] for array in read_arrays(path).values())


def test_a_narrow_terminal_wraps_only_the_widest_text():
    headers, row = ("kernel", "key", ">time"), ("a_very_long_name", "01234567", "1.25 ms")
    console = rich.console.Console(width=26, file=io.StringIO())
    console.print(rich_table(headers, [row], console.width))
    assert console.file.getvalue().split()[4:] == ["a_very_lo", "01234567", "1.25", "ms", "ng_name"]


def test_a_terminal_shows_a_live_table_and_ctrl_c_keeps_the_records():
    screen, terminal = pty.openpty()
    words = ["tune", "matmul", "m=96", "n=96", "k=96", "--seconds=600", "--threads=1", "--json"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        COMMAND + words,
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=environment,
        # Background jobs ignore it.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as tuning:
        os.close(terminal)
        shown = b""
        while b"a run takes" not in shown or b"GFLOP/s" not in shown:
            shown += os.read(screen, 4096)
        tuning.send_signal(signal.SIGINT)
        result = json.loads(tuning.communicate(timeout=200)[0])
    os.close(screen)
    assert (tuning.returncode, result["stopped"]) == (130, "cancelled")
    with open_records() as store:
        assert store.count() >= result["trials"] > 0
        assert store.bests()
