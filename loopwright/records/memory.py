"""Records that last only as long as the store: what `records=False` tunes into."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from loopwright.compute_dag import ComputeDAG
from loopwright.plan import Plan
from loopwright.records import lines
from loopwright.records.ranking import bests_of, refuted
from loopwright.records.record import Record, decode_dag
from loopwright.records.store import (
    Imported,
    Sizes,
    Store,
    check_keep,
    check_origin,
    check_some_filter,
    oldest_first,
)


class MemoryStore(Store):
    location = "memory"

    def __init__(self) -> None:
        self._origins: dict[Record, str] = {}
        self._plans: dict[Plan, str] = {}  # with their origins
        self._dags: dict[str, str] = {}
        self._lock = threading.RLock()

    def close(self) -> None:
        pass

    def add(self, records: Iterable[Record], origin: str = "local") -> int:
        check_origin(origin)
        listed = list(records)
        with self._lock:
            before = len(self._origins)
            for record in listed:
                self._origins.setdefault(record, origin)
                self._dags.setdefault(record.workload_key, record.dag_json)
            return len(self._origins) - before

    def import_lines(self, file: BinaryIO, origin: str | None = None) -> Imported:
        with lines.verified(file) as (found, plans, count, hashed):
            added = self.add(found, hashed if origin is None else origin)
            added += self.add_plans(plans, origin or hashed)
        return Imported(added, count - added, origin or hashed)

    def _select(self, origin: str | None = None, **fields: object) -> list[Record]:
        wanted = {name: value for name, value in fields.items() if value is not None}
        with self._lock:
            return [
                record
                for record, source in self._origins.items()
                if origin in (None, source)
                and all(getattr(record, name) == value for name, value in wanted.items())
            ]

    def find(
        self,
        key: str | None = None,
        *,
        target: str | None = None,
        threads: int | None = None,
        sizes: Sizes | None = None,
        origin: str | None = None,
        limit: int | None = None,
    ) -> Iterator[Record]:
        at = None if sizes is None else tuple(sizes)
        found = self._select(origin, workload_key=key, target=target, threads=threads, sizes=at)
        return iter(found[:limit])

    def bests(
        self,
        keys: Iterable[str] | None = None,
        *,
        target: str | None = None,
        threads: int | None = None,
    ) -> list[Record]:
        wanted = None if keys is None else set(keys)
        found = self._select(target=target, threads=threads)
        return bests_of(r for r in found if wanted is None or r.workload_key in wanted)

    def add_plans(self, plans: Iterable[Plan], origin: str = "local") -> int:
        new = dict.fromkeys(plans, check_origin(origin))
        with self._lock:
            before, self._plans = len(self._plans), new | self._plans
            return len(self._plans) - before

    def plans(
        self, model: str | None = None, *, target: str | None = None, origin: str | None = None
    ) -> list[Plan]:
        with self._lock:
            return oldest_first(
                plan
                for plan, source in self._plans.items()
                if model in (None, plan.model)
                and target in (None, plan.target)
                and origin in (None, source)
            )

    def workload(self, key: str) -> ComputeDAG | None:
        return decode_dag(self._dags[key]) if key in self._dags else None

    def workload_keys(self, *, after: str | None = None, limit: int | None = None) -> list[str]:
        with self._lock:
            return sorted(key for key in self._dags if key > (after or ""))[:limit]

    def origins(self) -> dict[str, int]:
        with self._lock:
            return dict(sorted(Counter([*self._origins.values(), *self._plans.values()]).items()))

    def delete(
        self,
        *,
        origin: str | None = None,
        machine: str | None = None,
        key: str | None = None,
        target: str | None = None,
    ) -> int:
        check_some_filter(origin, machine, key, target)
        with self._lock:
            plans = self.plans(target=target, origin=origin) if key is None else []
            doomed = [plan for plan in plans if machine in (None, plan.machine)]
            for plan in doomed:
                del self._plans[plan]
            return len(doomed) + self._drop(
                self._select(origin, machine=machine, workload_key=key, target=target)
            )

    def prune(self, keep: int = 1) -> int:
        check_keep(keep)
        with self._lock:
            count = self._drop(list(refuted(self._origins)))
            ordered = sorted(self._origins, key=lambda record: (record.slot, record.rank))
            slots = itertools.groupby(ordered, lambda record: record.slot)
            return count + self._drop([r for _, slot in slots for r in list(slot)[keep:]])

    def _drop(self, records: list[Record]) -> int:
        for record in records:
            del self._origins[record]
        return len(records)
