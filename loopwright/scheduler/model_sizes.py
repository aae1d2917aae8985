"""Sizes for the dimensions that `dims` leaves out, chosen so that the model can run at them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from loopwright.compute_dag import Expr
from loopwright.compute_dag.expr.dtypes import INDEX
from loopwright.graph import ir
from loopwright.graph.estimates import Estimates, batch_dims
from loopwright.graph.ir.types import dims_of
from loopwright.scheduler.sizes import Dims, default_size, defaulted_dims, expand_dims

_MAX_REPAIRS = 8
_MAX_GUESSES = 8  # for one dimension in one repair


class Scenarios(NamedTuple):
    combinations: list[dict[str, int]]
    #: The size that each dimension which was left out got, or a list if it got several.
    defaulted: dict[str, int | list[int]]


def scenarios(
    dims: Dims, names: Iterable[str], module: ir.Module | None = None, *, steps: bool = False
) -> Scenarios:
    """Given the `module`, defaults are moved until its guards hold. With `steps`, a decoder whose
    number of new tokens is left out is taken both to read a prompt and to add one token."""
    known = list(dict.fromkeys(names))
    left_out = defaulted_dims(dims, known)
    cache, found = _Cache.among(known, module), []
    batches = batch_dims(module) if module else []
    for given in dims if isinstance(dims, list | tuple) and dims else [dims]:
        free = list(defaulted_dims(given, known))
        for sizes in expand_dims(given, known):
            sizes |= {name: 1 for name in batches if name in free}
            for fitted in cache.fit(sizes, free, steps) if cache else [sizes]:
                found.append(_repaired(module, fitted, free) if module and free else fitted)
    found = expand_dims(found, known)
    got = {name: sorted({sizes[name] for sizes in found}) for name in left_out}
    return Scenarios(found, {name: s if len(s) > 1 else s[0] for name, s in got.items()})


class _Cache(NamedTuple):
    """The dimensions of a decoder with a cache. Only their names say that total = past + new:
    exporters index the attention mask with positions, and compare no sizes."""

    past: str
    new: str
    total: str | None

    @staticmethod
    def among(names: Sequence[str], module: ir.Module | None) -> _Cache | None:
        totals = [name for name in names if "total" in name.lower()]
        pasts = [name for name in names if "past" in name.lower() and name not in totals]
        rest = [name for name in names if name not in totals + pasts and default_size(name) > 1]
        if module is not None and len(rest) > 1:  # a cache may name its depth or its heads too
            inputs = [{dim.name for dim in dims_of(type_)} for type_ in module.main.signature]
            rest = [n for n in rest if any(n in own and own.isdisjoint(pasts) for own in inputs)]
        if len(pasts) != 1 or len(rest) != 1 or len(totals) > 1:
            return None
        return _Cache(pasts[0], rest[0], totals[0] if totals else None)

    def fit(self, sizes: dict[str, int], free: Sequence[str], steps: bool) -> list[dict[str, int]]:
        past, new, total = self
        if total is not None and total not in free:
            if past in free:
                count = min(1, sizes[total]) if new in free else sizes[new]
                return [sizes | {new: count, past: max(sizes[total] - count, 0)}]
            return [sizes | {new: max(sizes[total] - sizes[past], 1)} if new in free else sizes]
        cases = [sizes | {new: 1}, sizes] if steps and new in free else [sizes]
        return [case | {total: case[past] + case[new]} for case in cases] if total else cases


def _repaired(module: ir.Module, sizes: dict[str, int], free: Sequence[str]) -> dict[str, int]:
    """A guard that fails names what it wants: `total == past + new` holds the value for `total`,
    and `length <= 77` the limit. So each number in it is tried for each free dimension."""
    estimate, failing = _try(module, sizes)
    for _ in range(_MAX_REPAIRS):
        if not failing:
            break
        numbers = {estimate(part) for part in failing[0].walk() if part.dtype == INDEX}
        guesses = sorted(numbers - {0}, reverse=True)[:_MAX_GUESSES]
        tries = [sizes | {name: guess} for guess in guesses for name in free]
        best = min(tries, key=lambda sizes: len(_try(module, sizes)[1]), default=sizes)
        if len((outcome := _try(module, best))[1]) >= len(failing):
            break
        sizes, (estimate, failing) = best, outcome
    return sizes


def _try(module: ir.Module, sizes: Mapping[str, int]) -> tuple[Estimates, list[Expr]]:
    """The guards that fail at these sizes, up to the first size that only a run can tell."""
    estimate, failing = Estimates(module, sizes, default_size), []
    for node in module.main.body.nodes:
        if node.binds and not isinstance(node, ir.Define) and not _measures_input(node):
            break
        if isinstance(node, ir.Check) and not estimate(node.condition.astype(INDEX)):
            failing.append(node.condition)
    return estimate, failing


def _measures_input(node: ir.Node) -> bool:
    return isinstance(node, ir.Measure) and isinstance(node.args[0], ir.Parameter)
