"""The sizes that a model's dimensions get when `dims` leaves them out."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright.api.model_tasks import model_tasks
from loopwright.graph import TensorType as T
from loopwright.scheduler.model_sizes import scenarios
from tests.support import networks

DECODER = ["batch", "seq", "total", "past"]


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        (None, [(1, 1, 129, 128), (1, 128, 256, 128)]),
        ({"seq": 1, "past": [0, 64]}, [(1, 1, 1, 0), (1, 1, 65, 64)]),
        ({"total": 65}, [(1, 1, 65, 64)]),
        ([{"total": 9, "past": 2}, {"total": 9, "seq": 4}], [(1, 7, 9, 2), (1, 4, 9, 5)]),
        ({"seq": 2, "past": 3, "total": 40}, [(1, 2, 40, 3)]),
    ],
)
def test_a_decoders_total_is_its_past_and_its_new_tokens(dims, expected):
    found = scenarios(dims, DECODER, steps=True).combinations
    assert [tuple(sizes.values()) for sizes in found] == expected


def test_defaults_move_until_the_guards_hold():
    def joined(old, fresh, mask):
        return g.concatenate([old, fresh]) * mask

    module = g.trace(joined, T(("a",)), T(("b",)), T(("c",)))
    assert model_tasks(module).defaulted_dims == {"a": 128, "b": 128, "c": 256}
    assert model_tasks(module, {"a": 3, "b": 4}).defaulted_dims == {"c": 7}

    table = np.ones((77, 4), np.float32)
    module = g.trace(lambda x: x + g.constant(table)[: x.shape[0]], T(("length", 4)))
    assert model_tasks(module).defaulted_dims == {"length": 77}
    assert model_tasks(module, {"length": 90}).dims == [{"length": 90}]


@pytest.mark.slow
def test_a_decoder_is_tuned_with_no_dims(tmp_path):
    model, records = networks.decoder(layers=1), tmp_path / "records.db"
    result = lw.tune(model, trials=24, records=records, threads=1)
    assert result.defaulted_dims == {"batch": 1, "seq": [1, 128], "total": [129, 256], "past": 128}
    assert "total was not given: [129, 256]" in str(result)
    lw.compile(model, records=records, threads=1, require="tuned")


def test_the_first_axis_of_images_is_a_batch_whatever_its_name():
    module = g.trace(lambda x, y: (x + 1, y + 1), T(("a", 3, "b", "c")), T(("d", 8)))
    assert scenarios(None, "abcd", module).defaulted == {"a": 1, "b": 128, "c": 128, "d": 128}
    assert scenarios({"a": 6}, "abcd", module).combinations[0]["a"] == 6


def test_a_cache_that_names_its_depth_is_still_a_decoders():
    def step(tokens, mask, cache):
        return g.sum(tokens) + g.sum(mask) + g.sum(cache)

    module = g.trace(
        step, T(("batch", "seq")), T(("batch", "total")), T(("batch", "past", "depth"))
    )
    assert [(sizes["seq"], sizes["total"]) for sizes in model_tasks(module).dims] == [
        (1, 129),
        (128, 256),
    ]
