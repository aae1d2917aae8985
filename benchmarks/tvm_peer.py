"""TVM MetaSchedule as an engine. It runs in TVM's own environment; see against_tvm.py.

As a script it tunes one ONNX file and saves a library, which `open_model` then loads.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path


def open_model(path: str, threads: int):
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import tvm
    from tvm import relax

    main = relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())["main"]
    copies = {}

    def run(feeds):
        """TVM needs tensors of its own. Copying to and from them is not counted against it."""
        if id(feeds) not in copies:
            copies[id(feeds)] = feeds, [tvm.runtime.tensor(array) for array in feeds.values()]
        return map(tvm.runtime.Tensor.numpy, [main(*copies[id(feeds)][1])])

    return run


def tune(file: Path, library: Path, seconds: float, threads: int, batch: int) -> dict:
    """TVM's own pipeline for static shapes, with weights packed ahead of time, under a deadline.

    The batch of trials that is under way at the deadline is finished, and counts.
    """
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import onnx
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx
    from tvm.s_tir import meta_schedule as ms

    host = tvm.get_global_func("target.llvm_get_system_cpu")()
    target = tvm.target.Target({"kind": "llvm", "mcpu": str(host), "num-cores": threads})
    facts = {"version": tvm.__version__, "threads": threads, "trials": 0, "seconds": 0.0}

    @tvm.ir.utils.derived_object
    class Deadline(ms.measure_callback.PyMeasureCallback):
        def apply(self, scheduler, task, candidates, built, measured):
            errors = [result.error_msg for result in measured if result.error_msg]
            print(*set(errors), sep="\n")
            facts["trials"] += len(candidates) - len(errors)
            facts["seconds"] = time.monotonic() - start
            facts.setdefault("first_result_seconds", facts["seconds"])
            if facts["seconds"] >= seconds:
                raise TimeoutError

    passes = relax.transform
    with target, tempfile.TemporaryDirectory() as work:
        module = from_onnx(onnx.load(file), keep_params_in_input=False)
        module = passes.CanonicalizeBindings()(passes.DecomposeOpsForInference()(module))
        module = passes.AttachAttrLayoutFreeBuffers()(relax.get_pipeline("zero")(module))
        callbacks = [*ms.MeasureCallback.create("default"), Deadline()]
        # Its workers' start-up counts against their time limit, which a busy machine passes.
        builder = ms.builder.LocalBuilder(max_workers=threads, timeout_sec=300)
        runner = ms.runner.LocalRunner(timeout_sec=300)
        start = time.monotonic()
        try:
            ms.relax_integration.tune_relax(
                module, {}, target, work, 10**6, num_trials_per_iter=batch,
                measure_callbacks=callbacks, builder=builder, runner=runner, seed=0,
            )  # fmt: skip
        except Exception:
            if facts["seconds"] < seconds:
                raise
        if not facts["trials"]:
            raise SystemExit("every trial failed")
        module = passes.MetaScheduleApplyDatabase(work, enable_warning=True)(module)
        module = passes.FoldConstant()(passes.SplitLayoutRewritePreproc()(module))
    tvm.compile(module, target).export_library(str(library))
    return facts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("file", Path), ("library", Path), ("seconds", float), ("threads", int)):
        parser.add_argument(name, type=kind)
    parser.add_argument("batch", type=int)
    args = parser.parse_args()
    args.library.with_suffix(".json").write_text(json.dumps(tune(**vars(args))))
