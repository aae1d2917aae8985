"""Searching and sorting workloads.

The catalog has one row for each workload, with every word that it can be found by. A search is
then one pass over one narrow table, in any database. Tuners and imports add workloads without the
service's knowledge, so each search first adds the rows that are missing.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, bindparam, func, select, tuple_

from loopwright.errors import InputError
from loopwright.records.database import writing
from loopwright.records.record import decode_dag
from loopwright.records.schema import bests, dags, records, workloads
from loopwright.records.sql import BATCH
from loopwright.service import schemas
from loopwright.service.database import storable
from loopwright.service.explaining import outline
from loopwright.service.tables import catalog, kernels, model_kernels, models

Json = Mapping[str, Any]

MAX_TERMS = 8
MAX_WORDS_LENGTH = 100_000
_UNTUNED_SECONDS = 1e18


class Catalog:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def catch_up(self) -> None:
        with self._engine.connect() as connection:
            counts = (select(func.count()).select_from(table) for table in (workloads, catalog))
            stored, listed = map(connection.scalar, counts)
            if stored == listed:  # neither table ever loses a row
                return
            known = select(catalog.c.number).where(
                catalog.c.workload_key == workloads.c.workload_key
            )
            missing = connection.scalars(select(workloads.c.workload_key).where(~known.exists()))
            batches = list(_batches(missing))
        for keys in batches:
            with writing(self._engine, alone=True) as connection:
                reindex(connection, keys)
        if len(batches) > 1:  # without statistics, the planner scans whole tables for one page
            with writing(self._engine) as connection:
                for table in (catalog, workloads, dags, model_kernels, models):
                    connection.exec_driver_sql(f"ANALYZE {table.name}")

    def search(self, text: str, sort: schemas.Sort, after: str | None, limit: int) -> list[str]:
        """The keys of the workloads that match every word of `text`, from the key `after` on."""
        if len(terms := set(_folded(text).split())) > MAX_TERMS:
            raise InputError(f"search takes at most {MAX_TERMS} words, not {len(terms)}")
        self.catch_up()
        order = _order(sort, searching=bool(terms))
        is_descending = sort.startswith("-")
        query = select(catalog.c.workload_key).limit(limit)
        query = query.where(*(catalog.c.words.contains(term, autoescape=True) for term in terms))
        query = query.order_by(*(each.desc() if is_descending else each for each in order))
        with self._engine.connect() as connection:
            if after is not None:
                place = select(*order).select_from(catalog).where(catalog.c.workload_key == after)
                last = (after,) if sort.endswith("key") else connection.execute(place).first()
                if last is None:
                    raise InputError(f"the cursor {after!r} is not the `next` of any page")
                row, bound = tuple_(*order), tuple_(*last)
                query = query.where(row < bound if is_descending else row > bound)
            return list(connection.scalars(query))

    def describe(self, keys: Sequence[str]) -> dict[str, dict[str, Any]]:
        """The outline and name of each workload that exists, and the models that use it."""
        with self._engine.connect() as connection:
            names, users = _users(connection, keys)
            texts = _dag_texts(connection, keys)
        return {
            key: outline(decode_dag(text))
            | {"workload_key": key, "name": min(names[key], default=None), "models": users[key]}
            for key, text in texts.items()
        }


def _order(sort: schemas.Sort, *, searching: bool) -> list[ColumnElement[Any]]:
    """Adding nothing to a column keeps a search from visiting every row through its index."""
    key = catalog.c.workload_key
    match sort.removeprefix("-"):
        case "name":
            return [catalog.c.sort_name, key]
        case "added":
            return [catalog.c.number]
        case "time":
            largest = (
                select(records.c.latency_seconds)
                .join_from(bests, records, bests.c.id == records.c.id)
                .where(bests.c.workload_key == key)
                .order_by(bests.c.volume.desc(), records.c.latency_seconds)
                .limit(1)
            )
            last = -_UNTUNED_SECONDS if sort.startswith("-") else _UNTUNED_SECONDS
            return [func.coalesce(largest.scalar_subquery(), last), key]
    return [key + "" if searching else key]


def reindex(connection: Connection, keys: Iterable[str]) -> None:
    """Write the rows of these workloads anew. The caller must be the only writer."""
    for batch in _batches(keys):
        names, users = _users(connection, batch)
        found = _dag_texts(connection, batch)
        listed = select(catalog.c.workload_key).where(catalog.c.workload_key.in_(batch))
        known = set(connection.scalars(listed))
        rows = {
            key: _row(key, json.loads(text), names[key], users[key]) for key, text in found.items()
        }
        if new := [rows[key] | {"workload_key": key} for key in rows if key not in known]:
            connection.execute(catalog.insert(), new)
        if old := [rows[key] | {"key": key} for key in rows if key in known]:
            connection.execute(
                catalog.update().where(catalog.c.workload_key == bindparam("key")), old
            )


def _dag_texts(connection: Connection, keys: Sequence[str]) -> dict[str, str]:
    stored = select(workloads.c.workload_key, dags.c.json).where(workloads.c.workload_key.in_(keys))
    joined = stored.join_from(workloads, dags, workloads.c.dag_id == dags.c.id)
    return {row.workload_key: row.json for row in connection.execute(joined)}


def _users(
    connection: Connection, keys: Sequence[str]
) -> tuple[dict[str, set[str]], dict[str, list[Json]]]:
    """For each workload: what jobs and models have called it, and the models that use it."""
    names: dict[str, set[str]] = defaultdict(set)
    users: dict[str, list[Json]] = defaultdict(list)
    named = select(kernels.c.workload_key, kernels.c.name).where(kernels.c.workload_key.in_(keys))
    for key, name in connection.execute(named.distinct()):
        names[key].add(name)
    wanted = model_kernels.c.workload_key.in_(keys)
    using = select(models).where(models.c.id.in_(select(model_kernels.c.model).where(wanted)))
    titles = {row.id: row.summary["name"] for row in connection.execute(using)}
    used = select(model_kernels).where(wanted).order_by(model_kernels.c.model)
    for row in connection.execute(used):
        if row.model not in titles:  # it was uploaded between the two queries
            continue
        names[row.workload_key].update(filter(None, [row.name]))
        labels = schemas.KernelLabels.model_validate(row.labels).model_dump()
        users[row.workload_key].append({"id": row.model, "name": titles[row.model], **labels})
    return names, users


def _row(key: str, dag: Json, names: set[str], users: Sequence[Json]) -> dict[str, str]:
    """The DAG's JSON is read as it is, since decoding it takes fifty times as long."""
    computed = [tensor for tensor in dag["tensors"] if "body" in tensor]
    phrases = [key, *sorted(names), *(user["name"] for user in users)]
    phrases += [word for tensor in computed for word in (tensor["name"], _operator(tensor))]
    phrases += ["x".join(map(_size, tensor["shape"])) for tensor in dag["tensors"]]
    phrases += [layer for user in users for layer in user["layers"]]
    words = dict.fromkeys(_folded(" ".join(phrases)).split())
    name = min(names, default=dag["tensors"][dag["outputs"][0]]["name"])
    return {"sort_name": _folded(name)[:200], "words": " ".join(words)[:MAX_WORDS_LENGTH]}


def _operator(tensor: Json) -> str:
    """The usual name of a sum of products, for a workload that nobody has named."""
    nodes = tensor["body"] if isinstance(tensor["body"], list) else []
    loads = [node for node in nodes if node[0] == "load"]
    if tensor.get("reduce", {}).get("op") != "sum" or len(loads) < 2 or nodes[-1][0] != "mul":
        return ""
    rank = len(tensor["shape"])
    indices = [nodes[place] for load in loads for place in load[2]]
    sums = [[nodes[term] for term in index[1]] for index in indices if index[0] == "sum"]
    # A window's index adds an axis of the reduction to an axis of the output.
    windows = sum(len({n[1] < rank for n in terms if n[0] == "axis"}) == 2 for terms in sums)
    return f"conv{windows}d convolution" if windows else "matmul"


def _size(extent: object) -> str:
    return str(extent) if isinstance(extent, int) else "?"


def _folded(text: str) -> str:
    return storable(text.casefold(), MAX_WORDS_LENGTH)


def _batches(keys: Iterable[str]) -> Iterator[list[str]]:
    listed = list(dict.fromkeys(keys))
    return (listed[start : start + BATCH] for start in range(0, len(listed), BATCH))
