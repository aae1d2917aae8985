"""An LSTM over a sequence of any length: traced once, tuned, and checked against NumPy.

python examples/lstm.py [--seconds 10]
"""

import argparse

import numpy as np

import loopwright as lw
from loopwright import graph as g

FEATURES, HIDDEN = 48, 128

random = np.random.default_rng(0)
FROM_INPUT = random.normal(0, 0.1, (FEATURES, 4 * HIDDEN)).astype(np.float32)
FROM_STATE = random.normal(0, 0.1, (HIDDEN, 4 * HIDDEN)).astype(np.float32)
BIAS = random.normal(0, 0.1, 4 * HIDDEN).astype(np.float32)


def lstm(sequence):
    """The last hidden state of each sequence in the batch."""
    length, batch, _ = sequence.shape
    projected = sequence @ FROM_INPUT + BIAS  # one matmul for all steps

    def step(t, hidden, cell):
        enter, forget, candidate, show = g.split(hidden @ FROM_STATE + projected[t], 4, axis=1)
        cell = g.sigmoid(forget) * cell + g.sigmoid(enter) * g.tanh(candidate)
        return t + 1, g.sigmoid(show) * g.tanh(cell), cell

    zeros = g.zeros((batch, HIDDEN))
    _, hidden, _ = g.while_loop(lambda t, *_: t < length, step, (0, zeros, zeros))
    return hidden


def with_numpy(sequence):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    hidden = cell = np.zeros((sequence.shape[1], HIDDEN))
    for x in sequence:
        gates = x @ FROM_INPUT + hidden @ FROM_STATE + BIAS
        enter, forget, candidate, show = np.split(gates, 4, axis=1)
        cell = sigmoid(forget) * cell + sigmoid(enter) * np.tanh(candidate)
        hidden = sigmoid(show) * np.tanh(cell)
    return hidden


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=10, help="how long to tune")
    seconds = parser.parse_args().seconds

    module = g.trace(lstm, g.TensorType(("length", "batch", FEATURES)))
    print(lw.tune(module, seconds=seconds, dims={"length": 32, "batch": 4}))
    model = lw.compile(module)
    for length, batch in [(0, 1), (1, 4), (32, 4), (500, 3)]:
        sequence = random.normal(size=(length, batch, FEATURES)).astype(np.float32)
        (hidden,) = model.run({"sequence": sequence})
        np.testing.assert_allclose(hidden, with_numpy(sequence), atol=1e-4)
        print(f"length {length}, batch {batch}: agrees with NumPy")


if __name__ == "__main__":
    main()
