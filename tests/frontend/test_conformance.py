"""ONNX's own node cases: none may be answered wrongly, and only the known ones may be refused."""

import random

import onnx
import pytest

import loopwright as lw
from loopwright.frontend.onnx.source import subgraphs
from loopwright.frontend.onnx.tensors import DTYPES
from tests.support.onnx_cases import all_cases, operators_of, refusal_of

SAMPLE, SHARDS = 60, 8
MISSING = {"DequantizePacked", "ImageDecoder", "TfIdfVectorizer"}
MISSING |= {"Optional", "OptionalGetElement", "OptionalHasElement"}


def has_plain_tensors_only(graph):
    values = (*graph.input, *graph.output, *graph.value_info)
    plain = all(value.type.tensor_type.elem_type in DTYPES for value in values)
    return plain and all(has_plain_tensors_only(g) for node in graph.node for g in subgraphs(node))


def must_pass(name, case):
    if "training" in name or any(
        entry.domain.endswith((".ml", ".training")) for entry in case.model.opset_import
    ):
        return False
    graph = onnx.shape_inference.infer_shapes(case.model).graph
    return MISSING.isdisjoint(operators_of(graph)) and has_plain_tensors_only(graph)


def check(names):
    problems = []
    for name in names:
        case = all_cases()[name]
        try:
            refusal = refusal_of(case)
        except Exception as error:
            error.add_note(f"in the case {name}")
            problems.append(error)
            continue
        if refusal is not None and must_pass(name, case):
            problems.append(lw.UnsupportedError(f"{name} was refused: {refusal}"))
    if problems:
        raise ExceptionGroup(f"{len(problems)} of {len(names)} cases failed", problems)


def test_a_seeded_sample():
    check(random.Random(0).sample(list(all_cases()), SAMPLE) * 2)  # the second time from the cache


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_case(shard):
    check(list(all_cases())[shard::SHARDS])


@pytest.mark.slow
def test_most_cases_are_held_to_passing():
    assert sum(must_pass(*item) for item in all_cases().items()) >= 1850
