"""Runs a GPU schedule in the emulator, on outputs that start as NaN, and assembles its PTX."""

import contextlib
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import pytest

from loopwright.compute_dag.evaluate import size_of
from loopwright.cuda.lowering.ptx import compile_gpu
from loopwright.errors import ScheduleError
from loopwright.runtime.kernel import prepare_constants
from loopwright.scheduler.rules.space import Space
from loopwright.target import resolve_target
from loopwright.target.backend import backend_of
from tests.support.gpu.emulator import Emulator

TARGET = resolve_target("cuda:sm_80")
_FROM_WHEEL = Path(sysconfig.get_path("platlib"), "nvidia/cuda_nvcc/bin")
_FOLDERS = os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin", str(_FROM_WHEEL)])
PTXAS = shutil.which("ptxas", path=_FOLDERS)
needs_ptxas = pytest.mark.skipif(PTXAS is None, reason="ptxas is not installed")


class GpuRunner:
    def __init__(self, schedule, executor=Emulator):
        self.lowered = backend_of(TARGET).lower(schedule)
        self.dag = getattr(schedule, "dag", None) or schedule.variants[0].schedule.dag
        self.execute = executor(self.lowered.main)

    def __call__(self, *arrays, sizes=None):
        dag = self.dag
        sizes = dag.bind_sizes(dict(zip(dag.inputs, (a.shape for a in arrays), strict=True)), sizes)
        constants = [a for a, t in zip(arrays, dag.inputs, strict=True) if t.constant]
        outputs = [np.empty([size_of(e, sizes) for e in t.shape], t.dtype) for t in dag.outputs]
        for output in outputs:
            output.reshape(-1).view(np.uint8).fill(0xFF)
        given = [None if i in self.lowered.unused else a.copy() for i, a in enumerate(arrays)]
        slots = [*given, *prepare_constants(self.lowered, constants), *outputs]
        self.execute(slots, [sizes[d.name] for d in dag.dims])
        return outputs


def default_schedule(dag, sizes=None, target=TARGET, **values):
    return Space(dag, target, 1, sizes or {}).realize(values).schedule


def sampled_schedule(dag, sizes, rng, **values):
    space = Space(dag, TARGET, 1, sizes)
    for _ in range(200):
        with contextlib.suppress(ScheduleError):
            return space.realize(values, rng).schedule
    raise AssertionError("every candidate is over the device's limits")


def compiled(schedule, target=TARGET):
    return compile_gpu(backend_of(target).lower(schedule).main, target)


def assemble(ptx, target=TARGET):
    """What ptxas reports of each entry: registers, and bytes of stack, spills and shared memory."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [PTXAS, "-v", f"-arch={target.cpu}", source, "-o", source.with_suffix(".cubin")]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    words = {
        "registers": "registers",
        "stack": "bytes stack frame",
        "spills": "bytes spill",
        "shared": "bytes smem",
    }
    return {
        report.split("'")[1]: {
            name: sum(map(int, re.findall(rf"(\d+) {unit}", report)))
            for name, unit in words.items()
        }
        for report in result.stderr.split("Compiling entry function")[1:]
    }
