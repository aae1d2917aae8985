"""A binary Tree-LSTM over a data type: one compiled model for trees of every form.

python examples/tree_lstm.py [--seconds 10]
"""

import argparse

import numpy as np

import loopwright as lw
from loopwright import graph as g

FEATURES, HIDDEN = 48, 96

random = np.random.default_rng(0)
FROM_WORD = random.normal(0, 0.1, (FEATURES, 3 * HIDDEN)).astype(np.float32)
FROM_CHILDREN = random.normal(0, 0.1, (2 * HIDDEN, 5 * HIDDEN)).astype(np.float32)
BIAS = random.normal(0, 0.1, 5 * HIDDEN).astype(np.float32)

Tree = g.DataType("Tree")
Leaf = Tree.case("Leaf", g.TensorType((FEATURES,)))
Branch = Tree.case("Branch", Tree, Tree)
STATE = g.TensorType((HIDDEN,))


@g.function(Tree, returns=(STATE, STATE))
def encode(tree):
    """The hidden state and the cell at the root."""

    def leaf(word):
        enter, candidate, show = g.split(word @ FROM_WORD, 3)
        cell = g.sigmoid(enter) * g.tanh(candidate)
        return g.sigmoid(show) * g.tanh(cell), cell

    def branch(left, right):
        (left_hidden, left_cell), (right_hidden, right_cell) = encode(left), encode(right)
        gates = g.concatenate([left_hidden, right_hidden]) @ FROM_CHILDREN + BIAS
        enter, candidate, show, keep_left, keep_right = g.split(gates, 5)
        kept = g.sigmoid(keep_left) * left_cell + g.sigmoid(keep_right) * right_cell
        cell = g.sigmoid(enter) * g.tanh(candidate) + kept
        return g.sigmoid(show) * g.tanh(cell), cell

    return g.match(tree, {Leaf: leaf, Branch: branch})


def with_numpy(tree):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    if tree.constructor == "Leaf":
        enter, candidate, show = np.split(tree.fields[0] @ FROM_WORD, 3)
        kept = 0
    else:
        hiddens, cells = zip(*map(with_numpy, tree.fields), strict=True)
        enter, candidate, show, *keep = np.split(np.concatenate(hiddens) @ FROM_CHILDREN + BIAS, 5)
        kept = (sigmoid(np.array(keep)) * cells).sum(axis=0)
    cell = sigmoid(enter) * np.tanh(candidate) + kept
    return sigmoid(show) * np.tanh(cell), cell


def random_tree(leaves):
    """Outside a traced function, constructors make the values that a model takes."""
    if leaves == 1:
        return Leaf(random.normal(size=FEATURES).astype(np.float32))
    left = int(random.integers(1, leaves))
    return Branch(random_tree(left), random_tree(leaves - left))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=10, help="how long to tune")
    seconds = parser.parse_args().seconds

    module = g.trace(lambda tree: encode(tree)[0], Tree)
    print(lw.tune(module, seconds=seconds))
    model = lw.compile(module)
    for leaves in (1, 2, 17, 300):
        tree = random_tree(leaves)
        (hidden,) = model.run({"tree": tree})
        np.testing.assert_allclose(hidden, with_numpy(tree)[0], atol=1e-4)
        print(f"{leaves} leaves: agrees with NumPy")


if __name__ == "__main__":
    main()
