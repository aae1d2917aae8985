"""Records in SQLite or PostgreSQL."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import sqlalchemy as sa

from loopwright.compute_dag import ComputeDAG
from loopwright.errors import InputError, ResourceError
from loopwright.plan import Plan
from loopwright.records import database, lines, schema
from loopwright.records.files import prepare_file
from loopwright.records.migrating import migrate, revision_of
from loopwright.records.ranking import bests_of, refuted
from loopwright.records.record import MAX_DRIFT, REFUTES, STATUSES, Record, decode_dag, is_label
from loopwright.records.schema import RANK, SLOT, bests, dags, records, workloads
from loopwright.records.store import (
    Imported,
    Sizes,
    Store,
    check_keep,
    check_origin,
    check_some_filter,
    oldest_first,
    volume,
)

T = TypeVar("T")
Row = Mapping[Any, Any]

BATCH = 900  # before version 3.32, SQLite takes at most 999 values in a statement
_LAST_TRUSTED = STATUSES.index("checked")

_RECORDS = sa.select(records, dags.c.json).join_from(records, dags, records.c.dag_id == dags.c.id)
_BESTS = _RECORDS.join(bests, bests.c.id == records.c.id)

_REFUTING = records.c.error_json.startswith(f'"{REFUTES}')
# Version 0.1.0 stored a cost that took out any drift, however large.
_MISPRICED = sa.and_(
    ~records.c.drift.between(1 / MAX_DRIFT, MAX_DRIFT), records.c.cost != records.c.latency_seconds
)


class SqlStore(Store):
    def __init__(self, where: str | Path, *, create: bool = False) -> None:
        self.url = database.resolve_url(where)
        self.location = database.describe(self.url)
        if file := database.file_of(self.url):
            create = prepare_file(file, create)
        self.engine, self._is_first_write = database.connect(self.url), True
        # Closing folds SQLite's log into the file, so that copying the one file is a backup.
        weakref.finalize(self, self.engine.dispose)
        self._reader = database.connect(self.engine.url, reading=True)
        weakref.finalize(self, self._reader.dispose)
        with database.reporting(self.location):
            revision = revision_of(self.engine, schema.VERSION_TABLE)
        if not create and revision is None:
            raise InputError(f"{self.location} holds no Loopwright records; tune into it first")
        self._has_plans = False
        try:
            self._upgrade()
        except ResourceError:  # an older database that is read-only still serves its records
            if revision != schema.BEFORE_PLANS:
                raise

    def _upgrade(self) -> None:
        with database.reporting(self.location):
            migrate(self.engine, schema.MIGRATIONS, schema.VERSION_TABLE, schema.HEAD)
        self._has_plans = True

    def close(self) -> None:
        self.engine.dispose()
        self._reader.dispose()

    def _read(self, query: sa.Executable, values: Row | None = None) -> list[sa.RowMapping]:
        def rows() -> list[sa.RowMapping]:
            with self._reader.connect() as connection:
                return list(connection.execute(query, values).mappings())

        with database.reporting(self.location):
            try:
                return rows()
            except sa.exc.DBAPIError as error:
                if not error.connection_invalidated:
                    raise
                return rows()  # the database restarted, and the pool has dropped its connections

    @contextmanager
    def _writing(self) -> Iterator[sa.Connection]:
        """One writer at a time: a transaction is a few milliseconds, and none can deadlock."""
        if not self._has_plans:
            self._upgrade()
        with database.reporting(self.location):
            if self._is_first_write:  # the file may have been made elsewhere, and moved here
                self._reader.dispose()
                database.choose_journal(self.engine)
                self._is_first_write = False
            with database.writing(self.engine, alone=True) as connection:
                yield connection

    def add(self, records: Iterable[Record], origin: str = "local") -> int:
        check_origin(origin)
        if not (listed := list(records)):
            return 0
        with self._writing() as connection:
            return _insert(connection, listed, origin)

    def import_lines(self, file: BinaryIO, origin: str | None = None) -> Imported:
        if origin is not None:
            check_origin(origin)
        with lines.verified(file) as (found, plans, count, hashed), self._writing() as connection:
            added = _insert(connection, found, origin or hashed)
            added += _insert_plans(connection, plans, origin or hashed)
        return Imported(added, count - added, origin or hashed)

    def add_plans(self, plans: Iterable[Plan], origin: str = "local") -> int:
        listed = list(plans)
        with self._writing() as connection:
            return _insert_plans(connection, listed, check_origin(origin))

    def plans(
        self, model: str | None = None, *, target: str | None = None, origin: str | None = None
    ) -> list[Plan]:
        wanted = _matching(schema.plans, model=model, target=target, origin=origin)
        rows = self._read(sa.select(schema.plans.c.json).where(*wanted)) if self._has_plans else []
        return oldest_first(Plan.from_line(row["json"]) for row in rows)

    def add_workloads(self, computations: Iterable[ComputeDAG]) -> None:
        """Make DAGs known by their keys before they have any records."""
        pairs = [(dag.workload_key, dag.to_json()) for dag in computations]
        if pairs:
            with self._writing() as connection:
                _insert_dags(connection, pairs)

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
        text = None if sizes is None else schema.sizes_text(sizes)
        wanted = _matching(
            records, workload_key=key, target=target, threads=threads, sizes=text, origin=origin
        )
        position = records.c.position
        page = query = _RECORDS.where(*wanted).order_by(position)
        # One query a page, so that a slow reader holds no connection and no snapshot.
        while size := BATCH if limit is None else max(min(limit, BATCH), 0):
            rows = self._read(page.limit(size))
            yield from map(schema.from_row, rows)
            if len(rows) < size:
                return
            page = query.where(position > rows[-1]["position"])
            limit = None if limit is None else limit - size

    def count(self, key: str | None = None, origin: str | None = None) -> int:
        query = sa.select(sa.func.count().label("count")).select_from(records)
        wanted = _matching(records, workload_key=key, origin=origin)
        return int(self._read(query.where(*wanted))[0]["count"])

    def bests(
        self,
        keys: Iterable[str] | None = None,
        *,
        target: str | None = None,
        threads: int | None = None,
    ) -> list[Record]:
        query = _BESTS.where(*_matching(bests, target=target, threads=threads))
        queries = [query]
        if keys is not None:
            groups = _batches(filter(_can_match, set(keys)))
            queries = [query.where(bests.c.workload_key.in_(group)) for group in groups]
        found = [schema.from_row(row) for each in queries for row in self._read(each)]
        return sorted(found, key=lambda record: record.slot)

    def best(
        self, key: str, target: str, threads: int | None = None, sizes: Sizes | None = None
    ) -> Record | None:
        if not all(map(_can_match, (key, target, threads))):
            return None
        text = None if sizes is None else schema.sizes_text(sizes)
        given = zip(SLOT, (key, target, threads, text), strict=True)
        values = {name: value for name, value in given if value is not None}
        rows = self._read(_best_query(tuple(values)), values)
        return schema.from_row(rows[0]) if rows else None

    def workload(self, key: str) -> ComputeDAG | None:
        query = sa.select(dags.c.json).join(workloads, workloads.c.dag_id == dags.c.id)
        rows = self._read(query.where(*_matching(workloads, workload_key=key)))
        return decode_dag(rows[0]["json"]) if rows else None

    def workload_keys(self, *, after: str | None = None, limit: int | None = None) -> list[str]:
        if not _can_match(after):
            raise InputError(f"{after!r:.80} is not a workload key")
        key = workloads.c.workload_key
        rows = self._read(sa.select(key).where(key > (after or "")).order_by(key).limit(limit))
        return [row["workload_key"] for row in rows]

    def origins(self) -> dict[str, int]:
        counts = Counter[str]()
        for table in (records, schema.plans) if self._has_plans else (records,):
            query = sa.select(table.c.origin, sa.func.count().label("count")).group_by("origin")
            counts.update({row["origin"]: row["count"] for row in self._read(query)})
        return dict(sorted(counts.items()))

    def delete(
        self,
        *,
        origin: str | None = None,
        machine: str | None = None,
        key: str | None = None,
        target: str | None = None,
    ) -> int:
        check_some_filter(origin, machine, key, target)
        doomed = _matching(records, origin=origin, machine=machine, workload_key=key, target=target)
        matters = records.c.id.in_(sa.select(bests.c.id)) | _REFUTING
        with self._writing() as connection:
            keys = _keys(connection, *doomed, matters)
            count = connection.execute(records.delete().where(*doomed)).rowcount
            _rank_again(connection, keys)
            if key is None:
                theirs = _matching(schema.plans, origin=origin, machine=machine, target=target)
                count += connection.execute(schema.plans.delete().where(*theirs)).rowcount
        return count

    def prune(self, keep: int = 1) -> int:
        check_keep(keep)
        ranked = _ranked()
        surplus = sa.select(ranked.c.position).where(ranked.c.place > keep)
        with self._writing() as connection:
            count, keys = 0, _keys(connection, _REFUTING | _MISPRICED)
            _rank_again(connection, keys)
            for key in keys:
                found = connection.execute(_RECORDS.where(records.c.workload_key == key))
                for ids in _batches(r.id for r in refuted(map(schema.from_row, found.mappings()))):
                    deletion = records.delete().where(records.c.id.in_(ids))
                    count += connection.execute(deletion).rowcount
            done = connection.execute(records.delete().where(records.c.position.in_(surplus)))
            return count + done.rowcount


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, BATCH)), [])


def _can_match(value: str | int | None) -> bool:
    """False for a value that no row can hold, and that a database would refuse."""
    return value is None or (abs(value) < 2**31 if isinstance(value, int) else is_label(value))


def _matching(table: sa.Table, **filters: str | int | None) -> list[sa.ColumnElement[bool]]:
    return [
        table.c[name] == value if name == "sizes" or _can_match(value) else sa.false()
        for name, value in filters.items()
        if value is not None
    ]


@cache
def _best_query(filters: tuple[str, ...]) -> sa.Executable:
    """Built once, because building a statement costs more than running it."""
    winner = (
        sa.select(bests.c.id)
        .where(*(bests.c[name] == sa.bindparam(name) for name in filters))
        .order_by(bests.c.volume.desc(), *(bests.c[name] for name in RANK))
        .limit(1)
    )
    return _RECORDS.where(records.c.id == winner.scalar_subquery())


def _ranked() -> sa.Subquery:
    """Records with their `place` in their slot."""
    slot, rank = [records.c[name] for name in SLOT], [records.c[name] for name in RANK]
    place = sa.func.row_number().over(partition_by=slot, order_by=rank).label("place")
    return sa.select(records.c.position, place).subquery()


def _upsert(connection: sa.Connection, table: sa.Table) -> Any:
    """The INSERT of the connection's own dialect, which has ON CONFLICT."""
    return import_module(f"sqlalchemy.dialects.{connection.dialect.name}").insert(table)


def _insert(connection: sa.Connection, new: Iterable[Record], origin: str) -> int:
    """The caller is the only writer, so what is missing now is still missing at the insert."""
    added, contested = 0, set()
    for batch in _batches(new):
        _insert_dags(connection, [(record.workload_key, record.dag_json) for record in batch])
        missing = {record.id: record for record in batch}
        for known in connection.scalars(sa.select(records.c.id).where(records.c.id.in_(missing))):
            del missing[known]
        if rows := [schema.to_row(record, origin) for record in missing.values()]:
            connection.execute(records.insert(), rows)
            _offer(connection, rows)
        added += len(rows)
        contested |= {r.workload_key for r in missing.values() if r.is_trusted or r.refutes}
    # Comparing a new row with the best is enough, unless a row refutes or is mispriced.
    for group in _batches(contested):
        affected = _keys(connection, records.c.workload_key.in_(group), _REFUTING | _MISPRICED)
        _rank_again(connection, affected)
    return added


def _insert_plans(connection: sa.Connection, plans: Iterable[Plan], origin: str) -> int:
    table, added = schema.plans, 0
    for plan in plans:
        if connection.scalar(sa.select(table.c.id).where(table.c.id == plan.id)) is None:
            row = {name: getattr(plan, name) for name in ("id", "model", "target", "machine")}
            connection.execute(table.insert(), row | {"origin": origin, "json": plan.to_line()})
            added += 1
    return added


def _keys(connection: sa.Connection, *wanted: sa.ColumnElement[bool]) -> list[str]:
    return list(connection.scalars(sa.select(records.c.workload_key).where(*wanted).distinct()))


def _rank_again(connection: sa.Connection, keys: list[str]) -> None:
    """Work out these workloads' bests from their histories."""
    for group in _batches(keys):
        theirs = records.c.workload_key.in_(group)
        repriced = records.update().where(theirs, _MISPRICED).values(cost=records.c.latency_seconds)
        connection.execute(repriced)
        connection.execute(bests.delete().where(bests.c.workload_key.in_(group)))
    for key in keys:
        relevant = (records.c.tier <= _LAST_TRUSTED) | _REFUTING
        found = connection.execute(_RECORDS.where(records.c.workload_key == key, relevant))
        winners = bests_of(map(schema.from_row, found.mappings()))
        _offer(connection, [schema.to_row(record, origin="") for record in winners])


def _insert_dags(connection: sa.Connection, pairs: list[tuple[str, str]]) -> None:
    """`pairs` are workload keys and their DAGs' JSON."""
    texts = {schema.dag_id(text): text for _, text in pairs}
    firsts = {key: schema.dag_id(text) for key, text in reversed(pairs)}
    for table, rows in ((dags, texts), (workloads, firsts)):
        values = [dict(zip(table.c.keys(), row, strict=True)) for row in rows.items()]
        connection.execute(_upsert(connection, table).on_conflict_do_nothing(), values)


def _offer(connection: sa.Connection, rows: Iterable[Row]) -> None:
    """Make each trusted row the best of its slot, where it outranks the one that is."""
    trusted = [row for row in rows if row["tier"] <= _LAST_TRUSTED]
    trusted.sort(key=lambda row: [row[name] for name in RANK], reverse=True)
    winners = {tuple(row[name] for name in SLOT): row for row in trusted}
    values = [
        {name: row[name] for name in SLOT + RANK}
        | {"volume": volume(schema.parse_sizes(row["sizes"]))}
        for row in winners.values()
    ]
    if values:
        insert = _upsert(connection, bests)
        offered = {name: insert.excluded[name] for name in RANK}
        better = sa.tuple_(*offered.values()) < sa.tuple_(*(bests.c[name] for name in RANK))
        connection.execute(
            insert.on_conflict_do_update(index_elements=SLOT, set_=offered, where=better), values
        )
