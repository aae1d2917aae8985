"""Published models against onnxruntime: one compile each, several sizes."""

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import loopwright as lw
from benchmarks import zoo

pytestmark = pytest.mark.slow


def open_both(name):
    try:
        path = hf_hub_download(*zoo.PUBLISHED[name])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return lw.compile(path, records=False), onnxruntime.InferenceSession(path)


def assert_close(model, session, feeds, share):
    for got, want in zip(model.run(feeds), session.run(None, feeds), strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=0, atol=share * np.abs(want).max())


def test_minilm_serves_every_batch_and_length_up_to_its_table():
    model, session = open_both("minilm")
    with pytest.raises(lw.ShapeError, match="513 against 512"):
        model.run(zoo.sentence(1, 513))
    for batch, length in ((1, 1), (8, 5), (3, 77), (1, 512)):
        assert_close(model, session, zoo.sentence(batch, length), 1e-4)


def test_piper_takes_the_length_of_its_audio_from_the_data():
    model, session = open_both("piper")
    for phonemes in (3, 21):
        assert_close(model, session, zoo.speech(phonemes), 2e-3)  # a vocoder amplifies rounding
