"""Each script is also run by Python itself, on NumPy arrays: that is the oracle."""

import math

import numpy as np
import pytest

import loopwright as lw
from loopwright import script
from loopwright.lowering import ir
from loopwright.lowering.native import compile_function
from loopwright.runtime.function import LoadedFunction
from loopwright.target import host_target


def run_compiled(fn, x, outputs=4, fixed=False, threads=1):
    source = ir.Buffer("x", x.dtype.name, (len(x) if fixed else lw.dim("n"),))
    result = ir.Buffer("out", "int64", (outputs,))
    function = script.function(fn, [source, result], source, result)
    out = np.zeros(outputs, np.int64)
    loaded = LoadedFunction(compile_function(function, host_target()), threads)
    loaded([x, out], [len(x)] * len(function.dims))
    return out


def loops_and_jumps(x, out):
    total = 0
    for i in range(len(x)):
        if x[i] % 3 == 0:
            continue
        if total > 60:
            break
        total += x[i]
    steps, n = 0, abs(total) + 1
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    out[0], out[1] = total, steps
    for i in range(len(x) - 1, 0, -2):
        out[2] = out[2] * 2 + x[i]
    for i in reversed(range(1, len(x), 3)):
        out[-1] = out[-1] * 3 - x[i]


def first_pair(x, wanted):
    for i in range(len(x)):
        for j in range(i):
            if x[i] + x[j] == wanted:
                return i, j
    return -1, -1


def early_returns(x, out):
    for wanted in range(4, 9):
        i, j = first_pair(x, wanted)
        out[0] += i
        out[1] = out[1] * 2 + j
    if len(x) < 3:
        return
    out[2] = 1


def values_are_taken_when_assigned(x, out):
    a, b = 0, 1
    for _ in x:
        a, b = b, a + b
    out[0] = a
    old = out[0]
    out[0] = -5
    out[1] = old
    out[2], out[0] = out[0], out[1]


def widening(x, out):
    mean = 0
    for value in x:
        mean += value / 4
    out[0] = int(mean * 8)
    out[1] = math.ceil((len(x) + 2**40 + 1) / 2)
    out[2] = (len(x) > 0) + (len(x) > 1)


def lists(x, out):
    sizes = []
    for i in range(3):
        if i < len(x) and x[i] > 0:
            sizes.append(x[i])
        else:
            sizes.append(1)
    sizes[len(x) % 3] += 10
    first, *rest = sizes
    out[0], out[1] = first, math.prod(rest)
    out[2] = max(size * 2 for size in sizes)
    for place, size in enumerate(sizes):
        if size == 1:
            continue
        if size > 12:
            break
        out[3] += place + 1


def local_arrays_and_functions(x, out):
    counts = script.zeros((2, 5))

    def bucket(value):
        return value % 5

    for value in x:
        counts[int(value < 0), bucket(value)] += 1
    for row in counts:
        for i in range(5):
            out[0] = out[0] * 3 + row[i]
    out[1] = (3, 1, 4)[len(x) % 3]


def in_parallel(x, out):
    for i in script.parallel(4):
        own = script.empty(len(x))
        total = 0
        for j in range(len(x)):
            own[j] = x[j] * i
            total += own[j]
        out[i] = total


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        loops_and_jumps,
        early_returns,
        values_are_taken_when_assigned,
        widening,
        lists,
        local_arrays_and_functions,
        in_parallel,
    ],
)
def test_a_script_computes_what_python_does(fn, fixed):
    rng = np.random.default_rng(0)
    for size in (0, 2, 19):
        x, expected = rng.integers(-4, 14, size), np.zeros(4, np.int64)
        fn(x, expected)
        np.testing.assert_array_equal(run_compiled(fn, x, fixed=fixed, threads=2), expected)


def test_a_failed_assertion_shows_the_values():
    def with_message(x, out):
        assert x[0] < len(x), f"{x[0]} is not below {x.shape}"

    def bare(x, out):
        assert x[1] == 2 * len(x)

    with pytest.raises(lw.ShapeError, match=r"7 is not below \(2\)"):
        run_compiled(with_message, np.array([7, 9]))
    with pytest.raises(lw.ShapeError, match=r"x\[1\] is 9; 2 \* len\(x\) is 4"):
        run_compiled(bare, np.array([7, 9]))


def test_an_index_out_of_range_fails_the_call():
    def stray(x, out):
        out[x[0]] = 1

    with pytest.raises(lw.ShapeError, match="index 4 is out of range for out, of size 4"):
        run_compiled(stray, np.array([4]))


def test_a_view_cannot_reach_past_its_array():
    def stray(x, out):
        out[0] = x.reshape(2, 2)[1, 1]

    assert run_compiled(stray, np.arange(4))[0] == 3
    with pytest.raises(lw.ShapeError, match=r"cannot reshape \(3\) to \(2, 2\)"):
        run_compiled(stray, np.arange(3))


def growing_list(x, out):
    kept = []
    for value in x:
        kept.append(value)


def one_sided(x, out):
    if x[0]:
        y = 1
    out[0] = y


def racing(x, out):
    total = 0
    for i in script.parallel(len(x)):
        total += x[i]


def sized_by_data(x, out):
    script.zeros(x[0])


def with_try(x, out):
    try:
        out[0] = 1
    finally:
        out[1] = 1


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (growing_list, "a list cannot change in a loop"),
        (one_sided, "y is assigned on only one side"),
        (racing, "a parallel loop cannot assign"),
        (sized_by_data, "not on data"),
        (with_try, "`Try` statement cannot be compiled"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_line(fn, message):
    with pytest.raises(lw.InputError, match=rf"{message}.*in {fn.__name__}, .*line \d+"):
        run_compiled(fn, np.array([1]))
