"""Uploaded models, kept in the database under the hash of their bytes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, delete, exc, insert, select, update

from loopwright.records.database import writing
from loopwright.service import schemas
from loopwright.service.catalog import reindex
from loopwright.service.database import Database, Row, now, storable
from loopwright.service.tables import model_chunks, model_kernels, models, sample_chunks, samples
from loopwright.service.uploads import write_chunks

Json = Mapping[str, Any]


class Models:
    def __init__(self, database: Database) -> None:
        self._engine = database.engine

    def add(self, model: str, upload: Path, summary: Json, kernels: Sequence[Json]) -> None:
        row = {"id": model, "bytes": upload.stat().st_size, "summary": summary}
        try:
            with writing(self._engine) as connection:
                connection.execute(insert(models).values(**row, created=now(connection)))
                write_chunks(connection, model_chunks, upload, model=model)
        except exc.IntegrityError:
            pass  # the same bytes arrived twice at once
        self.note_kernels(model, kernels)

    def note_kernels(self, model: str | None, kernels: Sequence[Json]) -> None:
        """Make the kernels of a model or a job known to searches, by their names and layers."""
        rows = {
            kernel["workload_key"]: {
                "model": model,
                "workload_key": kernel["workload_key"],
                "name": storable(kernel["name"], 200),
                "labels": kernel["labels"] or {},
            }
            for kernel in kernels
        }
        with writing(self._engine, alone=True) as connection:
            if rows and model is not None and _row(connection, model) is not None:
                theirs = (model_kernels.c.model == model) & model_kernels.c.workload_key.in_(rows)
                connection.execute(delete(model_kernels).where(theirs))
                connection.execute(insert(model_kernels), list(rows.values()))
            reindex(connection, rows)

    def amend(self, model: str, **summary: str) -> None:
        with writing(self._engine, alone=True) as connection:
            if (row := _row(connection, model)) is not None:
                amended = update(models).values(summary=row.summary | summary)
                connection.execute(amended.where(models.c.id == model))
                reindex(connection, _keys(connection, model))

    def get(self, model: str) -> schemas.Model | None:
        return read_model(self._engine, model)

    def page(self, after: str | None, limit: int) -> schemas.ModelPage:
        query = select(models).where(models.c.id > (after or "")).order_by(models.c.id)
        with self._engine.connect() as connection:
            rows = connection.execute(query.limit(limit + 1)).all()
        items = [_describe(row) for row in rows[:limit]]
        return schemas.ModelPage(items=items, next=items[-1].id if len(rows) > limit else None)

    def delete(self, model: str) -> bool:
        """Its samples go with it. Its jobs go on, since they hold their own kernels."""
        with writing(self._engine, alone=True) as connection:
            # First, so that a sample that is being added is either refused or seen below.
            found = connection.execute(delete(models).where(models.c.id == model)).rowcount
            keys = _keys(connection, model)
            for table in (model_chunks, model_kernels, samples, sample_chunks):
                connection.execute(delete(table).where(table.c.model == model))
            reindex(connection, keys)
            return bool(found)


def read_model(engine: Engine, model: str) -> schemas.Model | None:
    with engine.connect() as connection:
        row = _row(connection, model)
    return None if row is None else _describe(row)


def _row(connection: Connection, model: str) -> Row | None:
    return connection.execute(select(models).where(models.c.id == model)).first()


def _keys(connection: Connection, model: str) -> Sequence[str]:
    query = select(model_kernels.c.workload_key).where(model_kernels.c.model == model)
    return connection.scalars(query).all()


def _describe(row: Row) -> schemas.Model:
    return schemas.Model.model_validate(row._asdict() | row.summary)
