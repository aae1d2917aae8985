"""The arguments of one `lw.compile`, apart from the model."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loopwright.options import DEFAULT_OPTIONS, Options
from loopwright.plan import Plan
from loopwright.scheduler.sizes import Dims
from loopwright.target import Target


@dataclass(frozen=True)
class Request:
    records: Any
    targets: tuple[Target, ...]
    threads: int
    dims: Dims = None
    options: Options = DEFAULT_OPTIONS
    plan: Plan | None = None  # the one that the tolerance selects, once it has been looked up

    def following(self, plan: Plan | None) -> Request:
        """With this plan. The user is told if the tolerance gains nothing."""
        if plan is not None and plan.is_exact:
            logging.getLogger("loopwright").warning("%s", plan.summary())
        return replace(self, plan=plan)

    def for_later(self) -> Request:
        """With a file of records by its absolute path: a later compile may follow a `chdir`."""
        records = self.records
        if isinstance(records, str | os.PathLike) and records and "://" not in os.fspath(records):
            return replace(self, records=Path(records).expanduser().absolute())
        return self
