"""Whole architectures with seeded weights agree with onnxruntime. They need no download."""

import numpy as np
import pytest

import loopwright as lw
from benchmarks import zoo
from tests.support import networks
from tests.support.peer import assert_agrees, assert_close, feeds_for, session_of


def continuation(batch, new, past):
    return zoo.continuation(batch, new, past, layers=2, heads=3, depth=16, vocabulary=503)


@pytest.mark.slow
@pytest.mark.parametrize("bottleneck", [False, True])
def test_a_residual_network(bottleneck):
    model = networks.resnet([2, 1, 1], 16, bottleneck=bottleneck, side=54, classes=10)
    assert_agrees(model, *(feeds_for(model, batch=size) for size in (1, 3)), tolerance=1e-4)


@pytest.mark.slow
def test_resnet18_at_full_size():
    assert_agrees(networks.resnet18(), zoo.image(1), zoo.image(2), tolerance=1e-4)


@pytest.mark.slow
def test_an_encoder_on_padded_batches():
    feeds = [zoo.text(*sizes) for sizes in [(1, 1), (3, 37), (2, 300)]]
    assert_agrees(networks.encoder(), *feeds, tolerance=1e-4)


@pytest.fixture(scope="module")
def decoders():
    model = networks.decoder()
    return lw.compile(model, records=False), session_of(model)


def test_a_decoder_with_a_cache(decoders):
    model, peer = decoders
    for sizes in [(1, 7, 0), (1, 1, 64), (2, 3, 5)]:
        feeds = continuation(*sizes)
        feeds["attention_mask"][1:, :2] = 0
        assert_close(model.run(feeds), peer.run(None, feeds), 1e-4)


def test_fifty_greedy_tokens_from_an_empty_past(decoders):
    model, peer = decoders
    expected = zoo.greedy(lambda feeds: peer.run(None, feeds), [46, 37, 333], continuation(1, 1, 0))
    assert len(np.unique(expected)) > 10
    assert zoo.greedy(model.run, [46, 37, 333], continuation(1, 1, 0)) == expected
