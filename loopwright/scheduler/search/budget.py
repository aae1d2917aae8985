"""The time and the trials that one run of the tuner may spend."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Callable

from loopwright.errors import InputError
from loopwright.scheduler.task import Stop

_ASK_SECONDS = 0.1


class OutOfBudget(Exception):
    """Raised through whatever is waiting, to end it."""

    def __init__(self, reason: Stop) -> None:
        super().__init__(reason)
        self.reason = reason


class Budget:
    def __init__(
        self,
        seconds: float | None,
        trials: int | None,
        should_stop: Callable[[], bool] | None = None,
    ) -> None:
        if seconds is not None and not (_is_a(seconds, numbers.Real) and 0 < seconds < math.inf):
            raise InputError(f"seconds must be a positive number, not {seconds!r}")
        if trials is not None and not (_is_a(trials, numbers.Integral) and trials > 0):
            raise InputError(f"trials must be a positive whole number, not {trials!r}")
        self.seconds = math.inf if seconds is None else float(seconds)
        self.trials = math.inf if trials is None else int(trials)
        self._should_stop = should_stop
        self._start = time.monotonic()
        self._asked = -math.inf

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    def share_left(self, trials_left: float, reserve: float) -> float:
        """Of the time or of the trials, whichever is nearer to its end."""
        pairs = (self.left - reserve, self.seconds), (trials_left, self.trials)
        return min((left / whole for left, whole in pairs if whole < math.inf), default=1.0)

    def check(self, reserve: float = 0.0) -> None:
        """Raise OutOfBudget if the run was cancelled, or only `reserve` seconds are left."""
        if self._should_stop is not None and self.elapsed - self._asked >= _ASK_SECONDS:
            if self._should_stop():
                raise OutOfBudget("cancelled")
            self._asked = self.elapsed
        if self.left <= reserve:
            raise OutOfBudget("seconds")


def _is_a(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
