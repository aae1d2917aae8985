"""The user's options for tuning and compiling, as one checked value that every layer passes on."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from loopwright.errors import InputError, suggest

# The options that change what a search may try. A tuning job carries them to its workers.
SEARCH_OPTIONS = ("winograd",)


@dataclass(frozen=True, slots=True)
class Options:
    """Each field is the argument of the same name in `lw.tune`, `lw.build` or `lw.compile`."""

    winograd: bool = True
    opt_level: int = 2
    executor: str = "vm"
    require: str | None = None
    memory_limit: int | None = None
    tolerance: float | None = None
    carry: Any = False  # a flag, or pairs of an input's and an output's name

    def __post_init__(self) -> None:
        _require_one_of("executor", self.executor, ("vm", "debug"))
        _require_one_of("require", self.require, (None, "tuned"))
        _require_flag("winograd", self.winograd)
        object.__setattr__(self, "tolerance", as_tolerance(self.tolerance))
        object.__setattr__(self, "carry", _as_carry(self.carry))

    @property
    def exact(self) -> bool:
        """Whether to refuse even the narrowing that a model's file permits."""
        return self.tolerance == 0

    def for_kernel(self, *, winograd_safe: bool) -> Options:
        """These options, less what the kernel's weights or its readers rule out."""
        return self if winograd_safe else replace(self, winograd=False)

    def to_job(self) -> dict[str, Any]:
        carry = {"carry": self.carry is True or dict(self.carry)} if self.carry else {}
        return {name: getattr(self, name) for name in SEARCH_OPTIONS} | carry

    @staticmethod
    def from_job(job: Mapping[str, Any]) -> Options:
        return Options(**{name: job[name] for name in SEARCH_OPTIONS if name in job})


def as_tolerance(value: Any) -> float | None:
    if value is None:
        return None
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 <= float(value) < math.inf
    ):
        raise InputError(f"tolerance must be a number, 0 or more, such as 2e-3; not {value!r:.80}")
    return abs(float(value))


def _as_carry(value: Any) -> bool | tuple[tuple[str, str], ...]:
    if value is None or type(value).__name__ in ("bool", "bool_"):
        return bool(value)
    pairs = tuple(value.items()) if isinstance(value, Mapping) else value
    if not (isinstance(pairs, tuple) and pairs and all(map(_is_pair_of_names, pairs))):
        raise InputError(
            "carry must be True, or a dict from input names to output names, such as "
            f"{{'state': 'stateN'}}; not {value!r:.80}"
        )
    return tuple(dict(pairs).items())


def _is_pair_of_names(pair: object) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and all(isinstance(n, str) for n in pair)


def _require_flag(name: str, value: object) -> None:
    """Refuses text where a switch is expected, since even "no" is true to Python."""
    if type(value).__name__ not in ("bool", "bool_"):  # by name, to take NumPy's without its import
        raise InputError(f"{name} must be True or False, not {value!r:.80}")


def _require_one_of(name: str, value: object, allowed: tuple[str | None, ...]) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        raise InputError(f"{name} cannot be {value!r}; {suggest(value, filter(None, allowed))}")


DEFAULT_OPTIONS = Options()
