"""Attention in blocks of keys, against NumPy in float64 and against the whole-row kernel."""

import numpy as np
import pytest

from loopwright import graph as g
from loopwright.graph.ops.online_softmax import BLOCK
from tests.support.plans import with_choices

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


def attention(group=1, **attrs):
    def attend(q, k, v, mask, blank):
        masks = [mask, blank] if attrs.get("blank_rows") else [mask]
        return g.attention(q, k, v, *masks, steps=("add",), group=group, **attrs)

    return g.trace(
        attend,
        g.TensorType((4, "rows", 21)),
        g.TensorType((4 // group, "keys", 21)),
        g.TensorType((4 // group, "keys", 17)),
        g.TensorType(("rows", "keys")),
        g.TensorType(("rows", 1), "bool"),
    )


def feeds(rows, keys, group=1):
    mask = np.where(RNG.random((rows, keys)) < 0.3, -np.inf, 0).astype("float32")
    mask[:, -1:] = 0
    arrays = normal(4, rows, 21), normal(4 // group, keys, 21), normal(4 // group, keys, 17)
    return [*arrays, mask, np.zeros((rows, 1), bool)]


@pytest.mark.parametrize("group", [1, 2])
def test_any_number_of_keys_and_blocks_that_are_masked_whole(group):
    model = with_choices(attention(group), "online_softmax")
    assert len(model.kernels) == 2
    for rows, keys in ((1, 1), (3, BLOCK), (29, BLOCK + 1), (5, 3 * BLOCK - 2)):
        q, k, v, mask, _ = given = feeds(rows, keys, group)
        mask[0, :-1] = -np.inf
        q[:, -1] *= 40  # the blocks' largest scores are then far apart
        scores = q.astype("float64") @ k.repeat(group, 0).swapaxes(1, 2) / 21**0.5 + mask
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        want = powers / powers.sum(-1, keepdims=True) @ v.repeat(group, 0)
        np.testing.assert_allclose(model.run(given)[0], want, atol=5e-5)


@pytest.mark.parametrize("attrs", [{}, {"nan_to_zero": True}, {"blank_rows": True}])
def test_rows_that_attend_to_nothing_or_hold_a_nan_are_as_without_blocks(attrs):
    whole, blocks = (with_choices(attention(**attrs), *c) for c in ([], ["online_softmax"]))
    given = _, _, _, mask, blank = feeds(6, BLOCK + 7)
    mask[0], mask[1, 3], mask[2, -2], mask[3], blank[3:5] = -np.inf, np.nan, np.inf, -np.inf, True
    for each in (given, feeds(2, 0), feeds(0, 5)):
        np.testing.assert_allclose(blocks.run(each)[0], whole.run(each)[0], atol=1e-5)


def test_a_short_fixed_length_stays_one_kernel():
    module = g.trace(lambda x: g.attention(x, x, x), g.TensorType((2, 64, 8)))
    assert len(with_choices(module, "online_softmax").kernels) == 1
