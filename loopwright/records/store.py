"""What every store of records does, whether it is a database or a service."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, Self

from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError
from loopwright.plan import Plan
from loopwright.records.record import Record, is_label

Sizes = Sequence[int]


@dataclass(frozen=True, slots=True)
class Imported:
    added: int
    duplicates: int
    origin: str  # `delete(origin=...)` undoes the import


class Store(ABC):
    """Safe to share between threads, and many processes may use one database.

    A *slot* is a workload key, target, thread count and sizes. Each slot has at most one best:
    its trusted record of lowest `Record.rank` that no other refutes. Filters that are None match
    everything. A store that cannot be reached raises ResourceError.
    """

    location: str  # for people: a path, or a URL without its password

    @abstractmethod
    def add(self, records: Iterable[Record], origin: str = "local") -> int:
        """Store all the records or none; returns how many were new. Adding twice is harmless."""

    @abstractmethod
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
        """Records of every status in the order in which they were stored, streamed."""

    @abstractmethod
    def bests(
        self,
        keys: Iterable[str] | None = None,
        *,
        target: str | None = None,
        threads: int | None = None,
    ) -> list[Record]:
        """The best of every slot, sorted by slot."""

    def best(
        self, key: str, target: str, threads: int | None = None, sizes: Sizes | None = None
    ) -> Record | None:
        """The best at `sizes`, or else at the largest sizes recorded."""
        found = self.bests([key], target=target, threads=threads)
        fitting = [r for r in found if sizes is None or r.sizes == tuple(sizes)]
        return min(fitting, key=lambda r: (-volume(r.sizes), r.rank), default=None)

    @abstractmethod
    def add_plans(self, plans: Iterable[Plan], origin: str = "local") -> int:
        """Store all the plans or none; returns how many were new."""

    @abstractmethod
    def plans(
        self, model: str | None = None, *, target: str | None = None, origin: str | None = None
    ) -> list[Plan]:
        """Oldest first, with those that later ones have replaced. `model` is a `Plan.model`."""

    @abstractmethod
    def workload(self, key: str) -> ComputeDAG | None:
        """The DAG that was first stored with this key."""

    @abstractmethod
    def workload_keys(self, *, after: str | None = None, limit: int | None = None) -> list[str]:
        """Sorted, starting past the key `after`."""

    @abstractmethod
    def origins(self) -> dict[str, int]:
        """How many records and plans came from each origin."""

    @abstractmethod
    def delete(
        self,
        *,
        origin: str | None = None,
        machine: str | None = None,
        key: str | None = None,
        target: str | None = None,
    ) -> int:
        """Remove the records and plans that match every filter; runners-up become the bests."""

    @abstractmethod
    def prune(self, keep: int = 1) -> int:
        """Keep the `keep` first unrefuted records of each slot; returns how many went."""

    @abstractmethod
    def import_lines(self, file: BinaryIO, origin: str | None = None) -> Imported:
        """Verify and store JSON Lines, all or none. The default origin is a hash of the lines."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.location!r})"


def volume(sizes: Sizes) -> float:
    """What "the largest sizes" compares; a logarithm, so that it cannot overflow."""
    return math.log2(math.prod(size + 1 for size in sizes))


def oldest_first(plans: Iterable[Plan]) -> list[Plan]:
    return sorted(plans, key=lambda plan: (plan.created, plan.id))


def check_origin(origin: str) -> str:
    if not origin or not is_label(origin):
        raise InputError(f"an origin is 1 to 255 printable characters, not {origin!r:.80}")
    return origin


def check_keep(keep: int) -> None:
    if type(keep) is not int or not 1 <= keep < 2**31:
        raise InputError(f"pruning keeps every best, so keep must be 1 or more, not {keep!r}")


def check_some_filter(*filters: str | None) -> None:
    if all(value is None for value in filters):
        raise InputError("say which records to delete: by origin, machine, workload key or target")
