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
MISSING |= {"RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"}
MIXES_RANKS = "test_loop16_seq_none"  # in a sequence whose length is known only at run time


def is_supported(type_):
    if (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        return is_supported(getattr(type_, kind).elem_type)
    return type_.tensor_type.elem_type in (*DTYPES, onnx.TensorProto.STRING)


def has_supported_types(graph):
    values = (*graph.input, *graph.output, *graph.value_info)
    own = all(is_supported(value.type) for value in values)
    return own and all(has_supported_types(g) for node in graph.node for g in subgraphs(node))


def must_pass(name, case):
    domains = [entry.domain for entry in case.model.opset_import]
    if "training" in name or name == MIXES_RANKS or "ai.onnx.preview.training" in domains:
        return False
    graph = onnx.shape_inference.infer_shapes(case.model).graph
    return MISSING.isdisjoint(operators_of(graph)) and has_supported_types(graph)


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
    assert sum(must_pass(*item) for item in all_cases().items()) >= 1890
