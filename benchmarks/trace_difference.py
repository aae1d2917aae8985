"""Where a quantised model's output parts from onnxruntime's, and whether either is at fault.

    python benchmarks/trace_difference.py minilm_int8 --sizes 1,128 --models models

The first table finds the first 8-bit tensor that differs, and gives one of its values from both
engines and, before rounding, from float64. Then it runs onnxruntime again with ours in place of
that one tensor: if the cause is there, the output moves by about as much as the engines differ.
The second table judges every layer of both engines against float64; see oracle.py.
"""

import os
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from oracle import Oracle, faults, worst_errors
from report import Report, choose, parser_for
from zoo import QUANTIZED, ZOO, locate

import loopwright as lw
from loopwright.tools.bench import relative_error

ENTRIES = {"minilm_quantized": ZOO["minilm_quantized"]} | QUANTIZED


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def with_constant(model, name, values):
    """The model with these values in place of a tensor that it computes."""
    model = deepcopy(model)
    for node in model.graph.node:
        node.output[:] = [f"{name} (unused)" if each == name else each for each in node.output]
    model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def first_difference(exposed, feeds, our_layers, their_layers):
    output = their_layers[-1].found
    cells = {"outputs differ by": f"{relative_error([our_layers[-1].found], [output]):.1e}"}
    details = ["values that differ", "ours", "onnxruntime", "float64", "moves its output by"]
    for ours, theirs in zip(our_layers, their_layers, strict=True):
        if ours.is_rounded and (places := np.flatnonzero(ours.found != theirs.found)).size:
            moved = session_of(with_constant(exposed, ours.name, ours.found)).run(None, feeds)
            found = (
                f"{places.size} of {ours.found.size:,}",
                ours.found.flat[places[0]],
                theirs.found.flat[places[0]],
                f"{ours.exact.flat[places[0]]:.7f}",
                f"{relative_error(moved[:1], [output]):.1e}",
            )
            return (
                cells | {"first 8-bit tensor": ours.name} | dict(zip(details, found, strict=True))
            )
    return cells | {"first 8-bit tensor": "none differs"} | dict.fromkeys(details, "")


def judged(layers):
    steps, share = worst_errors(layers)
    rounded = [layer for layer in layers if layer.is_rounded]
    flipped = sum(np.count_nonzero(np.abs(each.found - each.exact) > 0.5) for each in rounded)
    return {
        "rounded the other way": f"{flipped} of {sum(each.found.size for each in rounded):,}",
        "steps past a tie, at most": f"{steps:.1e}",
        "error of the floats": f"{share:.1e}",
        "first layer at fault": next(iter(faults(layers)), "none"),
    }


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"prefixes of: {', '.join(ENTRIES)}")
    add("--models", type=Path, default=Path("models"), help="the ONNX files' folder")
    add(
        "--sizes",
        nargs="+",
        type=lambda text: tuple(map(int, text.split(","))),
        help="each a batch, or for MiniLM BATCH,LENGTH (default: those in zoo.py)",
    )
    args = parser.parse_args()
    report, verdicts, ours_at_fault = Report(args), [], False
    report.table("The first difference; outputs as a share of the largest")
    for name in choose(parser, args.names, list(ENTRIES)):
        if (file := locate(name, args.models)) is None:
            parser.error(f"{name} is not in {args.models}; `make models` makes it")
        oracle = Oracle(onnx.load(file))
        model, peer = lw.compile(oracle.exposed, records=False), session_of(oracle.exposed)
        for sizes in args.sizes or ENTRIES[name].checked:
            feeds = ENTRIES[name].feeds(*sizes)
            ours = oracle.audit(feeds, model.run(feeds))
            theirs = oracle.audit(feeds, peer.run(None, feeds))
            case = {"model": name, "sizes": "x".join(map(str, sizes))}
            report.row(case | first_difference(oracle.exposed, feeds, ours, theirs))
            verdicts.append(case | {"engine": "loopwright"} | judged(ours))
            verdicts.append(case | {"engine": "onnxruntime"} | judged(theirs))
            ours_at_fault |= bool(faults(ours))
    report.table("Each layer against float64, from the engine's own 8-bit inputs")
    for cells in verdicts:
        report.row(cells)
    if ours_at_fault:
        sys.exit("a layer of ours is further from float64 than rounding explains")


if __name__ == "__main__":
    main()
