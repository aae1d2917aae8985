"""Random ONNX models with several symbolic sizes, and what onnxruntime computes for them."""

import random

import numpy as np

from tests.support.onnx import random_operands as o
from tests.support.onnx.growing import Growth, need
from tests.support.onnx.random_layers import LAYERS
from tests.support.onnx.random_steps import STEPS

_SAMPLES = 8


def branch(m, rng, x):
    def arm():
        return m.subgraph([], lambda: [_chain(m, rng, x, rng.randint(0, 2))])

    if rng.random() < 0.6:
        test = m.op(rng.choice(["Less", "Equal"]), o.any_size(m, rng, 1), o.any_size(m, rng, 0))
    else:
        test = o.given(m, [rng.random() < 0.5 for _ in m.live], "bool")
    (then, (a,)), (otherwise, (b,)) = arm(), arm()
    need((a.dtype, a.ndim) == (b.dtype, b.ndim))
    y = m.op("If", test, then_branch=then, else_branch=otherwise)
    y.exact, y.scale = a.exact and b.exact, max(a.scale, b.scale)
    return y


def loop(m, rng, x):
    """The body is grown on the first turn's values, and may change the shape of what it carries."""
    need(x.exact)
    turn, flag = (m.value(dict.fromkeys(m.live, np.array(v))) for v in (0, True))
    state, stacks = m.value(x.arrays), rng.random() < 0.4

    def body():
        m.values += [state, m.op("Unsqueeze", turn, [0])]
        y = _chain(m, rng, state, rng.randint(1, 2))
        need(y.exact and (y.dtype, y.ndim) == (x.dtype, x.ndim))
        need(not stacks or m.shape(y) == m.shape(x))
        return [m.op("Less", turn, 1) if rng.random() < 0.2 else flag, y, *[state] * stacks]

    turns = o.scalar(m, o.small_size(m, rng, int(stacks), 3))
    graph, _ = m.subgraph([turn, flag, state], body)
    # onnxruntime wants to know the ranks of these two.
    for declared in graph.input[:2]:
        declared.type.tensor_type.shape.SetInParent()
    results = m.op("Loop", turns, True, x, body=graph, outputs=1 + stacks)
    m.values += results if stacks else []
    return rng.choice(results) if stacks else results


def scan(m, rng, x):
    need(x.exact and x.ndim and x.dtype != "bool")
    axis = rng.randrange(x.ndim)
    first = m.op("Gather", o.filled(m, x), 0, axis=axis)
    state, item = m.value(first.arrays), m.value(first.arrays)

    def body():
        total = m.op(rng.choice(["Add", "Max"]), state, item)
        y = _chain(m, rng, total, 1)
        need(y.exact)
        return [total, y]

    graph, (_, y) = m.subgraph([state, item], body)
    order = {f"scan_{side}_directions": [rng.randint(0, 1)] for side in ("input", "output")}
    order |= {"scan_input_axes": [axis], "scan_output_axes": [rng.randint(0, y.ndim)]}
    results = m.op("Scan", first, x, body=graph, num_scan_inputs=1, outputs=2, **order)
    m.values += results
    return results[1]


_WEIGHTS = STEPS | LAYERS | {branch: 3, loop: 4, scan: 1}


class _RandomGrowth(Growth):
    def __init__(self, seed):
        super().__init__(seed, _SAMPLES)
        # Each model has favourite steps, since faults hide where a few operators keep meeting.
        self._odds = [weight * self.rng.choice([0.1, 0.1, 1, 4]) for weight in _WEIGHTS.values()]

    def steps(self, rng, count):
        return rng.choices(list(_WEIGHTS), self._odds, k=count)


def _apply(m, step, seed, x):
    rng = random.Random(seed)
    y = step(m, rng, o.cast(m, x, "float32") if step in LAYERS else x)
    need(y.ndim <= 5 and all(np.abs(a).max(initial=0) < 4096 for a in y.arrays.values()))
    return y


def _chain(m, rng, x, length):
    for step in m.steps(rng, length):
        x = m.attempt(_apply, step, rng.random(), x) or x
    return x


def _extents(rng):
    """Three sizes in each sample: primes, small ones, equal ones, ones, a long one and a zero."""
    rows = [rng.sample([2, 3, 5, 7], 3), rng.choices(range(2, 7), k=3), [rng.randint(2, 4)] * 3]
    rows += [rng.sample([1, 4, 5], 3), rng.sample([1, 1, rng.choice([1, 3])], 3)]
    rows += [rng.sample([2, 3, rng.choice([16, 17, 35])], 3), rng.choices(range(1, 10), k=3)]
    return list(zip(*rows, rng.sample([0, 2, rng.choice([0, 1, 3])], 3), strict=True))


def grow(seed):
    """The finished Growth, and the values that are its outputs."""
    m = _RandomGrowth(seed)
    rng, extents = m.rng, _extents(m.rng)
    shape = [rng.choice([*extents, m.fixed(rng.choice([1, 2, 3, 4, 6, 8]))]) for _ in range(3)]
    shape = [*shape[: rng.choice([1, 2, 2, 3])], m.fixed(rng.choice([2, 4, 6, 16]))]
    dtype = rng.choice(["float32", "float32", "float32", "int64"])
    m.values += [m.input(rng.sample(shape, len(shape)), dtype) for _ in range(2)]
    wanted, done = rng.randint(3, 8), []
    for _ in range(80):
        (step,) = m.steps(rng, 1)
        # The same step on another value often makes the same kernel, with its sizes in new roles.
        choice = rng.choice(done) if done and rng.random() < 0.15 else (step, rng.random())
        x = m.values[-1] if rng.random() < 0.7 else rng.choice(m.values)
        if (y := m.attempt(_apply, *choice, x)) is not None:
            m.values.append(y)
            done.append(choice)
        if len(done) == wanted:
            break
    used = {name for node in m.nodes for name in node.input}
    ends = [v for v in m.values[2:] if v.name not in used or rng.random() < 0.1]
    return m, list(dict.fromkeys([m.values[-1], *ends, *m.values[: rng.random() < 0.1]]))


def disagreement(outputs, sample, results):
    """How the results differ from onnxruntime's, if they do."""
    for value, got in zip(outputs, results, strict=True):
        wanted = value.arrays[sample]
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"{value.name} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        if not np.allclose(got, wanted, rtol=0, atol=0 if value.exact else 1e-4 * value.scale):
            return f"{value.name} is {got.ravel()[:8]}..., not {wanted.ravel()[:8]}..."
    return None
