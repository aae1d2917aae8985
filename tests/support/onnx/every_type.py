"""ONNX's node cases in other types and on hard inputs, against its reference in float64."""

import functools
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import loopwright as lw
from loopwright.frontend.onnx.coverage import is_supported
from loopwright.frontend.onnx.schemas import find_schema
from loopwright.frontend.onnx.tensors import DTYPES
from tests.support import hard_inputs
from tests.support.onnx_cases import all_cases

#: Inputs that hold data. The others, such as scales, boxes and variances, keep the case's values.
_DATA = {"A", "B", "C", "Y", "K", "V", "W", "a", "b", "key", "value", "updates", "Inputs"}
_DATA |= {"data_0", "inputs", "slope", "weight", "weights"}
#: The reference of these fails for integers, so it is given floats, and either rounding is right.
_FOR_FLOATS_ONLY = {"GridSample"}
_LARGEST = 20_000  # elements; the reference is slow


def _is_plain(case):
    graph = case.model.graph
    values = (*graph.input, *graph.output)
    if len(graph.node) != 1 or any(v.type.tensor_type.elem_type not in DTYPES for v in values):
        return False
    if not set(graph.node[0].input) <= {"", *(value.name for value in graph.input)}:
        return False
    if any(attribute.type == attribute.GRAPH for attribute in graph.node[0].attribute):
        return False
    inputs, outputs = case.examples[0]
    return bool(inputs) and all(0 < np.size(x) <= _LARGEST for x in (inputs[0], outputs[0]))


def opset_of(model):
    return {entry.domain: entry.version for entry in model.opset_import}[model.graph.node[0].domain]


@functools.cache
def cases_by_operator():
    found = defaultdict(list)
    for name, case in all_cases().items():
        node = case.model.graph.node[0]
        if "training_dropout" in name or not _is_plain(case):
            continue
        if is_supported(node.domain, node.op_type, opset_of(case.model)):
            found[node.op_type].append((name, case.model, case.examples[0][0]))
    return found


class Trial:
    """One node in one opset. The inputs of one type variable take a type of choice."""

    def __init__(self, model, arrays, opset=None):
        self.model, self.node = model, model.graph.node[0]
        self.opset = opset or opset_of(model)
        pairs = zip(model.graph.input, arrays, strict=True)
        self.arrays = {v.name: np.asarray(x) for v, x in pairs if v.name in self.node.input}
        self.schema = find_schema(self.node.domain, self.node.op_type, self.opset)
        formals = self.schema.inputs
        self.formals = {
            name: formals[min(i, len(formals) - 1)]
            for i, name in enumerate(self.node.input)
            if name
        }
        first = self.first = formals[1 if self.node.op_type == "Where" else 0]
        self.data = [
            name
            for name, formal in self.formals.items()
            if formal is first or (formal.variable == first.variable and formal.name in _DATA)
        ]

    def retyped(self, variable, dtype):
        with np.errstate(all="ignore"):
            return {
                name: x.astype(dtype) if self.formals[name].variable == variable else x
                for name, x in self.arrays.items()
            }

    def model_for(self, arrays, opset):
        """The data are its inputs, and the rest are constants."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
            if name in self.data
        ]
        constants = [numpy_helper.from_array(x, n) for n, x in arrays.items() if n not in self.data]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.node.output if name]
        graph = helper.make_graph([self.node], "trial", inputs, outputs, constants)
        opsets = {e.domain: e.version for e in self.model.opset_import} | {self.node.domain: opset}
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid(*o) for o in opsets.items()]
        )

    def exact(self, arrays):
        """The reference's results in float64, and in the opset of the case."""
        wide = {n: x.astype("float64") if x.dtype.kind == "f" else x for n, x in arrays.items()}
        if self.node.op_type in _FOR_FLOATS_ONLY:
            wide |= {name: wide[name].astype("float64") for name in self.data}
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(self.model_for(wide, opset_of(self.model)))
            return [np.asarray(y) for y in evaluator.run(None, {n: wide[n] for n in self.data})]

    def problems(self, own, makers, random):
        """What is wrong on each kind of data. A maker of None stands for the arrays themselves."""
        model, dtype = self.model_for(own, self.opset), own[self.data[0]].dtype.name
        compiled = lw.compile(model, records=False, threads=1)
        declared = onnx.shape_inference.infer_shapes(model).graph.output
        for make in makers:
            made = self.data[:1] if make in hard_inputs.NOT_FINITE else self.data
            arrays = own | {n: make(random, own[n].shape, dtype) for n in made if make}
            outputs = compiled.run({name: arrays[name] for name in self.data})
            wanted, slack = self._wanted(arrays, dtype, random)
            for value, *compared in zip(declared, outputs, wanted, slack, strict=True):
                expected = DTYPES.get(value.type.tensor_type.elem_type, compared[0].dtype)
                if compared[0].dtype != expected:
                    yield f"{value.name} is {compared[0].dtype}, not {expected}"
                elif problem := difference(*compared):
                    yield f"on {make.__name__ if make else 'its own data'}, {value.name} {problem}"

    def _wanted(self, arrays, dtype, random):
        """The results, and how far they move when the inputs move by a few roundings."""
        wanted = self.exact(arrays)
        slack = [0.0] * len(wanted)
        for _ in range(2 * dtype.startswith("float")):
            step = 1e-14 if dtype == "float64" else 2e-6
            moved = {
                n: np.asarray(arrays[n] * (1 + step * random.uniform(-1, 1, arrays[n].shape)))
                for n in self.data
            }
            for place, (a, b) in enumerate(zip(wanted, self.exact(arrays | moved), strict=True)):
                if a.shape == b.shape and a.dtype.kind == "f":
                    with np.errstate(all="ignore"):
                        slack[place] = max(slack[place], largest_finite(a - b))
        return wanted, slack


def largest_finite(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def difference(got, wanted, slack=0.0):
    """None if `got` is `wanted` rounded once, but for float32's error and the slack."""
    if got.shape != wanted.shape:
        return f"has the shape {got.shape}, not {wanted.shape}"
    if got.dtype.kind != "f":
        close = (got == wanted) if wanted.dtype.kind != "f" else np.abs(got - wanted) < 1 + 1e-4
    else:
        with np.errstate(all="ignore"):
            limits, rounded = np.finfo(got.dtype), wanted.astype(got.dtype)
            share = 1e-7 if got.dtype == "float64" else 3e-6  # attributes are float32
            floor = float(limits.smallest_subnormal) if got.dtype == "float16" else 1e-37
            bound = float(limits.eps) / 2 * np.abs(wanted) + share * largest_finite(wanted)
            close = np.isfinite(wanted) & (np.abs(got - wanted) <= bound + slack + floor)
            close |= (got == rounded) | (np.isnan(got) & np.isnan(wanted))
    if close.all():
        return None
    return f"has {got[~close][:3]} for {wanted[~close][:3]}, at {(~close).sum()} of {got.size}"
