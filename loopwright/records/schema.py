"""The tables as the newest migration leaves them, and how a record sits in a row."""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from loopwright.errors import InputError
from loopwright.records.record import STATUSES, Record, digest

MIGRATIONS = Path(__file__).parent / "migrations"
VERSION_TABLE = "lw_records_version"
HEAD = "0002"
BEFORE_PLANS = "0001"

SLOT = ("workload_key", "target", "threads", "sizes")
RANK = ("tier", "cost", "id")  # `Record.rank`

metadata = sa.MetaData()

# By the hash of their text: DAGs with one key can differ in names, and a line never changes.
dags = sa.Table(
    "lw_dags",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("json", sa.Text, nullable=False),
)

_SORTED_KEY = sa.String(64).with_variant(sa.String(64, collation="C"), "postgresql")

workloads = sa.Table(
    "lw_workloads",
    metadata,
    sa.Column("workload_key", _SORTED_KEY, primary_key=True),
    sa.Column("dag_id", sa.String(32), nullable=False),
)

records = sa.Table(
    "lw_records",
    metadata,
    sa.Column("position", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("id", sa.String(32), nullable=False),
    sa.Column("workload_key", sa.String(64), nullable=False),
    sa.Column("target", sa.String(64), nullable=False),
    sa.Column("threads", sa.Integer, nullable=False),
    sa.Column("sizes", sa.Text, nullable=False),
    sa.Column("tier", sa.SmallInteger, nullable=False),  # the status's place in STATUSES
    sa.Column("cost", sa.Double),
    sa.Column("latency_seconds", sa.Double),
    sa.Column("drift", sa.Double, nullable=False),
    sa.Column("origin", sa.String(255), nullable=False),
    sa.Column("machine", sa.String(255), nullable=False),
    sa.Column("version", sa.String(255), nullable=False),
    sa.Column("created", sa.Double, nullable=False),
    sa.Column("dag_id", sa.String(32), nullable=False),
    sa.Column("error_json", sa.Text),  # escaped, since PostgreSQL's text cannot hold a NUL
    sa.Column("schedule_json", sa.Text, nullable=False),
    sa.Index("lw_records_by_id", "id", unique=True),
    sa.Index("lw_records_by_key", "workload_key", "position"),
    sa.Index("lw_records_by_origin", "origin", "position"),
    sqlite_autoincrement=True,
)

# One row a slot, kept in step by every write, so `best` costs the same however long the history.
bests = sa.Table(
    "lw_bests",
    metadata,
    sa.Column("workload_key", sa.String(64), primary_key=True),
    sa.Column("target", sa.String(64), primary_key=True),
    sa.Column("threads", sa.Integer, primary_key=True),
    sa.Column("sizes", sa.Text, primary_key=True),
    sa.Column("volume", sa.Double, nullable=False),
    sa.Column("tier", sa.SmallInteger, nullable=False),
    sa.Column("cost", sa.Double, nullable=False),
    sa.Column("id", sa.String(32), nullable=False),
)

plans = sa.Table(
    "lw_plans",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("model", sa.String(32), nullable=False),
    sa.Column("target", sa.String(64), nullable=False),
    sa.Column("origin", sa.String(255), nullable=False),
    sa.Column("machine", sa.String(255), nullable=False),
    sa.Column("json", sa.Text, nullable=False),
    sa.Index("lw_plans_by_model", "model"),
)

_COPIED = (
    *("workload_key", "target", "threads", "latency_seconds", "drift"),
    *("machine", "version", "created", "schedule_json"),
)

dag_id = lru_cache(maxsize=512)(digest)


def sizes_text(sizes: Sequence[int]) -> str:
    return ",".join(map(str, sizes))


def parse_sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(","))) if text else ()


def to_row(record: Record, origin: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in _COPIED} | {
        "id": record.id,
        "sizes": sizes_text(record.sizes),
        "tier": STATUSES.index(record.status),
        "cost": None if record.latency_seconds is None else record.cost,
        "origin": origin,
        "dag_id": dag_id(record.dag_json),
        "error_json": None if record.error is None else json.dumps(record.error),
    }


def from_row(row: sa.RowMapping) -> Record:
    """`row` has the columns of `records`, and its DAG's `json`."""
    try:
        return Record(
            **{name: row[name] for name in _COPIED},
            sizes=parse_sizes(row["sizes"]),
            status=STATUSES[row["tier"]],
            error=None if row["error_json"] is None else json.loads(row["error_json"]),
            dag_json=row["json"],
        )
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"record {row['id']} is damaged: {error}") from None
