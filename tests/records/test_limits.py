"""The bound on a kernel's time counts only the work that cannot be avoided."""

import pytest

import loopwright as lw
from loopwright.records import Record
from loopwright.records.limits import check_possible

N = 4096


def claim(read, seconds, *, constant=False, target="cpu:znver3"):
    """Of a large product, of which the output takes what `read` says."""
    a, b = (lw.placeholder((N, N), name=name, constant=constant) for name in "ab")
    x, k = lw.placeholder((N,), name="x"), lw.reduce_axis(N)
    c = lw.compute((N, N), lambda i, j: lw.sum(a[i, k] * b[k, j], axis=k), name="c")
    y = lw.compute((N, N), lambda i, j: read(c, i, j) + x[j], name="y")
    schedule = lw.Schedule(lw.ComputeDAG([x, a, b, y]))
    return Record.of(schedule, target=target, threads=1, latency_seconds=seconds)


def test_a_product_that_is_needed_whole_takes_time():
    with pytest.raises(lw.InputError, match="past the limits"):
        check_possible(claim(lambda c, i, j: c[j, i], 1e-3))
    check_possible(claim(lambda c, i, j: c[j, i], 1e-3, target="cuda:sm_90"))


@pytest.mark.parametrize(
    ("read", "constant"),
    [
        (lambda c, i, j: c[i, i], False),
        (lambda c, i, j: c[0, j], False),
        (lambda c, i, j: lw.where(i < 1, c[i, j], 0.0), False),
        (lambda c, i, j: c[i, j], True),
    ],
    ids=["diagonal", "row", "condition", "constants"],
)
def test_work_that_a_schedule_may_skip_is_not_counted(read, constant):
    check_possible(claim(read, 1e-3, constant=constant))
    with pytest.raises(lw.InputError, match="past the limits"):
        check_possible(claim(read, 1e-6, constant=constant))  # the output must still be written
