"""A float matrix that is both a table and a product's weights is held once."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g

RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((4099, 67), "float32")
STORED = {
    "float32": (TABLE, 4),
    "float16": (TABLE.astype("float16").astype("float32"), 2),
    "bfloat16": ((TABLE.view("uint32") & 0xFFFF0000).view("float32"), 2),
}


def compiled(table, weights, **attrs):
    def decoder(ids):
        return g.matmul(g.tanh(g.take(table, ids, 0)), weights, **attrs) + 1

    return lw.compile(g.trace(decoder, g.TensorType(("batch", "length"), "int64")), records=False)


def weight_bytes(model):
    return sum(array.nbytes for array in model.program.constants)


@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize("copied", [False, True])
def test_it_is_held_once_and_read_rightly(kind, copied):
    table, item = STORED[kind]
    model = compiled(table, table.T.copy()) if copied else compiled(table, table, transpose_b=True)
    assert weight_bytes(model) < 1.02 * item * table.size
    for ids in ([[4098]], [[0, -1, 31, 32, -4099]], RNG.integers(0, 4099, (3, 19))):
        want = np.tanh(table[ids].astype("float64")) @ table.T + 1
        np.testing.assert_allclose(model.run([np.array(ids)])[0], want, atol=2e-5)
    with pytest.raises(lw.ShapeError, match="4099 is out of range"):  # it lies in the padding
        model.run([np.array([[4099]])])


def test_matrices_that_differ_in_one_element_stay_apart():
    other = TABLE.T.copy()
    other[-1, -1] += 1
    (got,) = compiled(TABLE, other).run([np.array([[7]])])
    np.testing.assert_allclose(
        got[0, 0], np.tanh(TABLE[7].astype("float64")) @ other + 1, atol=2e-5
    )
