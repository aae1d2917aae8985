"""Where a compiled script could part from Python without a word: it agrees, or it is refused."""

import functools
import importlib
import math
from collections import namedtuple

import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as g
from loopwright import script
from tests.script.test_script import run_compiled

Pair = namedtuple("Pair", "first second")
SIZES = {3: 30, 5: 50}


def row_keeps_its_place(x, out):
    table, at = x.reshape(2, 3), 0
    for i in range(2):
        row = table[at]
        at = 1 - at
        out[i] = row[0]
    row = table[out[2]]
    out[2] = 1
    out[3] = row[1]


def range_keeps_its_bounds(x, out):
    out[0] = 3
    steps = range(out[0])
    out[0] = 5
    for i in steps:
        out[1] += x[i]


def containers_keep_their_values(x, out):
    listed, pair = list((out[0], 1)), Pair(out[0], 2)  # noqa: C410
    out[0] = 7
    out[1], out[2] = listed[0], pair.first


def enumerate_sees_later_writes(x, out):
    out[0] = 1
    for i, value in enumerate(out):
        if i < 3:
            out[i + 1] = value + x[i]


def zip_and_slices_see_later_writes(x, out):
    out[0] = 2
    for i, value in zip(range(1, 4), out[:3], strict=True):
        out[i] = value * 3
    sizes = [x[0], 1, 1]
    for i, size in enumerate(sizes):
        sizes[(i + 1) % 3] += size
    out[0] = sizes[2]


def unrolled_loop_sees_later_writes(x, out):
    seen = []
    for value in out:
        seen.append(value)
        out[3] += x[1]
    out[0] = seen[3]


def repeating_a_list_changes_it(x, out):
    first = second = [x[0]]
    first *= 2
    out[0] = len(second)


def floats_keep_their_width(x, out):
    out[0] = int((0.1, 1)[x[0] - 4] * 1e10)
    parts = [0.0, 0.0]
    parts[x[0] - 4] = 0.1
    out[1] = int(parts[0] * 1e10)
    out[2] = int(max(0.1, 4.1, x[1]) * 1e10)
    out[3] = int(sum([0.1, x[0]]) * 1e10) + int(math.prod([x[0], 0.1]) * 1e10)


def comparisons_stop_early(x, out):
    for i in range(8):
        if 0 <= i < len(x) > x[i]:
            out[0] += 1


def a_chosen_list_may_change(x, out):
    sizes = [x[0], 1] if x[1] else [2, x[2]]
    sizes[1] += 5
    out[0], out[1] = sizes
    out[2] = sum(out[:2])


def a_chosen_list_has_its_branchs_changes(x, out):
    first, second = [1], [2]
    if x[0]:
        second = first
        first[0] = 7
    out[0] = second[0]


def doubled(fn):
    @functools.wraps(fn)
    def wrapper(*args):
        return 2 * fn(*args)

    return wrapper


@doubled
def head(values):
    return values[0]


def wrappers_run_too(x, out):
    out[0] = head(x)


@pytest.mark.parametrize(
    "fn",
    [
        row_keeps_its_place,
        range_keeps_its_bounds,
        containers_keep_their_values,
        enumerate_sees_later_writes,
        zip_and_slices_see_later_writes,
        unrolled_loop_sees_later_writes,
        repeating_a_list_changes_it,
        floats_keep_their_width,
        comparisons_stop_early,
        a_chosen_list_may_change,
        a_chosen_list_has_its_branchs_changes,
        wrappers_run_too,
    ],
)
def test_it_agrees_with_python(fn):
    x, expected = np.array([4, 3, 9, 5, 2, 8]), np.zeros(4, np.int64)
    fn(x, expected)
    np.testing.assert_array_equal(run_compiled(fn, x, fixed=True), expected)


def list_changed_before_break(x, out):
    found = [-1]
    for i in range(len(x)):
        if x[i] == 9:
            found[0] = i
            break
    out[0] = found[0]


def list_changed_before_continue(x, out):
    count = [0]
    for value in x:
        if value > 4:
            count[0] += 1
            continue
        out[1] += 1
    out[0] = count[0]


def list_changed_before_second_return(x, out):
    def mark(marks):
        if x[0] == 0:
            return
        if x[1] == 3:
            marks[0] = 1
            return

    marks = [0]
    mark(marks)
    out[0] = marks[0]


def one_of_two_lists(x, out):
    a, b = [0], [1]
    chosen = a if x[0] else b
    chosen[0] = 5
    out[0] = a[0]


def one_of_two_lists_returned(x, out):
    def pick(a, b):
        if x[0]:
            return a
        return b

    a, b = [0], [1]
    chosen = pick(a, b)
    a.append(5)
    out[0] = len(chosen)


def slice_is_written(x, out):
    rest = out[1:]
    rest[0] = 5


def slice_outlives_a_write(x, out):
    rest = out[1:]
    out[1] = 5
    out[0] = rest[0]


def slice_is_multiplied(x, out):
    out[0] = (out[:2] * 2)[0]


def sizes_in_a_set(x, out):
    out[0] = len(set((len(x), 6)))  # noqa: C405


def size_in_a_dict(x, out):
    out[0] = SIZES.get(x[1], 0)


def tuples_in_order(x, out):
    out[0] = (len(x), 1) < (6, 2)


def is_three(value):
    return 1 if value == 3 else 0


def function_called_by_python(x, out):
    out[0] = sum(map(is_three, (x[0], x[1])))


def step_of_zero(x, out):
    for _ in range(0, 3, x[0] - 4):
        out[0] = 1


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (list_changed_before_break, "a list cannot change in a loop"),
        (list_changed_before_continue, "a list cannot change in a loop"),
        (list_changed_before_second_return, "a list cannot change in a loop"),
        (one_of_two_lists, "may be the same list"),
        (one_of_two_lists_returned, "may be the same list"),
        (slice_is_written, "a slice of an array cannot be changed"),
        (slice_outlives_a_write, "while a slice of it has a name"),
        (slice_is_multiplied, "no arithmetic"),
        (sizes_in_a_set, r"set\(\) needs values that are known"),
        (size_in_a_dict, r"get\(\) needs values that are known"),
        (tuples_in_order, "compare their items"),
        (function_called_by_python, "write a comprehension"),
        (step_of_zero, "step of a range cannot be 0"),
    ],
)
def test_it_is_refused(fn, message):
    with pytest.raises(lw.InputError, match=message):
        run_compiled(fn, np.array([4, 3, 9, 5, 2, 8]))


def test_a_long_script_compiles_unless_it_holds_too_much_at_once():
    def long(x, out):
        for i, value in enumerate(x):
            out[0] = out[0] * 3 % 1001 + value * i
        out[1] = sum(x) + max(x)

    def wide(x, out):
        out[0] = sum([*x, *x])

    x, expected = np.arange(200), np.zeros(4, np.int64)
    long(x, expected)
    np.testing.assert_array_equal(run_compiled(long, x, fixed=True), expected)
    with pytest.raises(lw.UnsupportedError, match="numbers at once"):
        run_compiled(wide, x, fixed=True)


def test_a_function_without_source_cannot_test_for_equality():
    names = {}
    exec("def pick(size):\n    return 1 if size == 2 else 0", names)

    def caller(x, out):
        out[0] = pick(len(x))

    pick = names["pick"]
    with pytest.raises(lw.InputError, match="the source of pick is not in a file"):
        run_compiled(caller, np.arange(2))


def test_a_reloaded_module_is_compiled_from_its_new_source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    file = tmp_path / "edited_script.py"
    file.write_text("def fill(x, out):\n    out[0] = 1\n")
    old = (module := importlib.import_module("edited_script")).fill
    assert run_compiled(old, np.arange(2))[0] == 1
    file.write_text("def fill(x, out):\n    out[0] = 22\n")
    assert run_compiled(importlib.reload(module).fill, np.arange(2))[0] == 22
    assert run_compiled(old, np.arange(2))[0] == 1


def scratches_its_input(x, *, out):
    x[0] = 1


def fills_a_local_array(x, *, out):
    own = script.zeros(1)
    own[0] = 1
    out[0] = own[0]


def test_an_operator_cannot_write_to_its_operands():
    def traced(function):
        op = lw.register_op(function, name="writer", shape=lambda x: (1,))
        try:
            return g.trace(lambda x: op(x), g.TensorType((2,)))
        finally:
            g.unregister("writer")

    traced(fills_a_local_array)
    with pytest.raises(lw.InputError, match="is an input, so it cannot be written"):
        traced(scratches_its_input)
