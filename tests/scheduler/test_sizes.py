import numpy as np
import pytest

import loopwright as lw
from loopwright.scheduler.sizes import defaulted_dims, expand_dims


def test_lists_are_crossed_and_dicts_are_exact():
    crossed = expand_dims({"a": [1, 2], "b": np.array([3, 4])}, "ab")
    assert [(sizes["a"], sizes["b"]) for sizes in crossed] == [(1, 3), (1, 4), (2, 3), (2, 4)]
    exact = [{"a": 1, "b": 3}, {"a": 2, "b": 4}]
    assert expand_dims(exact * 2, "ab") == exact


def test_a_dimension_that_is_left_out_gets_a_reported_default():
    names = ["batch_size", "length"]
    assert expand_dims(None, names) == [{"batch_size": 1, "length": 128}]
    assert defaulted_dims({"length": 7}, names) == {"batch_size": 1}


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"lenght": 3}, "did you mean 'length'"),
        *[({"length": bad}, "must be a size") for bad in (-1, 1.5, "16", [], True, None, [[1]])],
        ({"length": range(10**12)}, "more than 64 combinations"),
        (16, "takes a dict"),
    ],
)
def test_bad_dims_are_named(dims, message):
    with pytest.raises(lw.InputError, match=message):
        expand_dims(dims, ["length"])
