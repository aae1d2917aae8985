"""ONNX's own node cases, whose operators meet placement in ways that no handmade graph does."""

import random
from functools import partial

import pytest

import loopwright as lw
from loopwright import onnx_backend
from tests.frontend.test_conformance import check
from tests.support.onnx_cases import all_cases


@pytest.mark.slow
@pytest.mark.usefixtures("gpu")
def test_a_seeded_sample_of_node_cases(monkeypatch):
    monkeypatch.setattr(onnx_backend, "compile", partial(lw.compile, target="cuda", records=False))
    check(random.Random(7).sample(list(all_cases()), 100))
