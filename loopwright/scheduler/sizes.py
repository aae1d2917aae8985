"""`dims=`: the sizes at which a computation's speed matters."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from loopwright.errors import InputError, suggest

Sizes: TypeAlias = Mapping[str, int]
Dims: TypeAlias = Mapping[str, int | Iterable[int]] | Sequence[Mapping[str, int]] | None

MAX_COMBINATIONS = 64
MAX_SIZE = 2**62
DEFAULT_SIZE = 128


def default_size(name: str) -> int:
    """Latency is usually wanted for one sample, and other dimensions are of middling size."""
    return 1 if "batch" in name.lower() or name == "N" else DEFAULT_SIZE


def expand_dims(dims: Dims, names: Iterable[str]) -> list[dict[str, int]]:
    """The combinations that `dims` stands for: at least one, each with a size for every name."""
    known = list(dict.fromkeys(names))
    combinations: dict[tuple[int, ...], None] = {}
    for given in _as_mappings(dims):
        for name in given:
            if name not in known:
                raise InputError(
                    f"dims names the unknown dimension {name!r}; {suggest(name, known)}"
                )
        lists = [_as_sizes(name, given.get(name, default_size(name))) for name in known]
        if len(combinations) + math.prod(map(len, lists)) > MAX_COMBINATIONS:
            raise InputError(
                f"dims gives more than {MAX_COMBINATIONS} combinations of sizes; a few that are "
                "far apart serve the sizes between them too"
            )
        combinations.update(dict.fromkeys(itertools.product(*lists)))
    return [dict(zip(known, sizes, strict=True)) for sizes in combinations]


def defaulted_dims(dims: Dims, names: Iterable[str]) -> dict[str, int]:
    """The dimensions that `dims` leaves out, with the size that each gets."""
    given = _as_mappings(dims)
    return {name: default_size(name) for name in names if any(name not in g for g in given)}


def _as_mappings(dims: Dims) -> list[Mapping[str, Any]]:
    if dims is None or isinstance(dims, Mapping):
        return [dims or {}]
    if isinstance(dims, list | tuple) and all(isinstance(item, Mapping) for item in dims):
        return list(dims) or [{}]
    raise InputError(
        f"dims takes a dict such as {{'m': [1, 128]}} or a list of dicts, not {dims!r}"
    )


def _as_sizes(name: str, value: Any) -> list[int]:
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    items = list(itertools.islice(value, MAX_COMBINATIONS + 1)) if several else [value]
    try:
        sizes = [-1 if isinstance(item, bool) else operator.index(item) for item in items]
    except TypeError:
        sizes = []
    if not sizes or not all(0 <= size <= MAX_SIZE for size in sizes):
        raise InputError(f"dims[{name!r}] must be a size or a list of sizes, not {value!r:.80}")
    return list(dict.fromkeys(sizes))
