"""Published and exported models agree with onnxruntime, untuned, at several sizes.

Models that exist only for PyTorch are looked for in $LOOPWRIGHT_MODELS, or else in `models`;
benchmarks/export_models.py makes them.
"""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from benchmarks import zoo
from loopwright import frontend
from loopwright.api.bench import relative_error
from loopwright.graph import ir
from loopwright.graph.pipeline import prepare
from loopwright.graph.traversal import nodes_in
from tests.peer import assert_close, session_of

pytestmark = pytest.mark.slow

EXPORTED = ("resnet18", "resnet50", "distilbert", "distilgpt2_kv")


def file_of(name):
    try:
        file = zoo.locate(name, Path(os.environ.get("LOOPWRIGHT_MODELS", "models")))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return file or pytest.skip(f"{name} has not been exported")


def feeds_of(name):
    entry = zoo.ZOO[name.removesuffix("_dynamo")]
    return [entry.feeds(*sizes) for sizes in entry.checked]


@pytest.mark.parametrize("name", ["minilm", *EXPORTED, *(f"{name}_dynamo" for name in EXPORTED)])
def test_agrees_to_a_ten_thousandth(name):
    file = file_of(name)
    model, peer = lw.compile(file, records=False), session_of(file, optimize=True)
    for feeds in feeds_of(name):
        assert_close(model.run(feeds), peer.run(None, feeds), 1e-4)


def distances(name, all_sizes):
    """For each input: ours from the nearer of onnxruntime's two answers, and theirs apart."""
    file = file_of(name)
    model, peers = lw.compile(file, records=False), (session_of(file), session_of(file, True))
    rows = []
    for sizes in all_sizes:
        feeds = zoo.ZOO[name].feeds(*sizes)
        ours, plain, fast = model.run(feeds), *(peer.run(None, feeds) for peer in peers)
        nearer = min(relative_error(ours, plain), relative_error(ours, fast))
        rows.append((nearer, relative_error(fast, plain)))
    return np.transpose(rows)


def test_quantised_minilm_agrees_as_closely_as_onnxruntime_does_with_itself():
    """An input's error is either float32's or, once any rounding flips, some percent."""
    ours, theirs = distances("minilm_quantized", zoo.ZOO["minilm_quantized"].checked)
    assert ours.mean() <= theirs.mean()
    assert np.quantile(ours, 0.1) <= 1e-6


def test_piper_agrees_as_closely_as_onnxruntime_does_with_itself():
    ours, theirs = distances("piper", [(9,), (24,), (33,), (47,), (61,)])
    assert ours.max() <= max(1e-4, theirs.max())


def test_minilm_refuses_a_length_past_its_position_table():
    model = lw.compile(file_of("minilm"), records=False)
    with pytest.raises(lw.LoopwrightError, match="513"):
        model.run(zoo.sentence(1, 513))


@pytest.mark.parametrize("name", ["distilgpt2_kv", "distilgpt2_kv_dynamo"])
def test_fifty_greedy_tokens_from_an_empty_past(name):
    def generate(run):
        return zoo.greedy(run, [464, 3797, 3332], zoo.continuation(1, 1, 0))

    file = file_of(name)
    peer = session_of(file, optimize=True)
    assert generate(lw.compile(file, records=False).run) == generate(lambda f: peer.run(None, f))


def test_a_layer_of_minilm_is_seven_kernels():
    module = prepare(frontend.import_model(file_of("minilm")))
    calls = [node for node in nodes_in(module.main.body) if isinstance(node, ir.KernelCall)]
    anchors = Counter(call.kernel.name.split("_")[0] for call in calls[2:])  # after the inputs' two
    assert anchors == {"matmul": 4 * 6, "attention": 6, "normalize": 2 * 6}
