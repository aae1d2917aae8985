"""Uploaded models, kept in the database under the hash of their bytes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sqlalchemy import delete, exc, insert, select

from loopwright.records.database import writing
from loopwright.service import schemas
from loopwright.service.database import Database, Row, now
from loopwright.service.tables import model_chunks, models

CHUNK_BYTES = 4 << 20


class Models:
    def __init__(self, database: Database) -> None:
        self._engine = database.engine

    def add(self, model: str, upload: Path, summary: Mapping[str, Any]) -> schemas.Model:
        row = {"id": model, "bytes": upload.stat().st_size, "summary": summary}
        try:
            with writing(self._engine) as connection, upload.open("rb") as file:
                connection.execute(insert(models).values(**row, created=now(connection)))
                for place, data in enumerate(iter(lambda: file.read(CHUNK_BYTES), b"")):
                    chunk = {"model": model, "place": place, "data": data}
                    connection.execute(insert(model_chunks), chunk)
        except exc.IntegrityError:
            pass  # the same bytes arrived twice at once
        return schemas.Model.model_validate({**row, **summary})

    def get(self, model: str) -> schemas.Model | None:
        with self._engine.connect() as connection:
            row = connection.execute(select(models).where(models.c.id == model)).first()
        return None if row is None else _describe(row)

    def page(self, after: str | None, limit: int) -> schemas.ModelPage:
        query = select(models).where(models.c.id > (after or "")).order_by(models.c.id)
        with self._engine.connect() as connection:
            rows = connection.execute(query.limit(limit + 1)).all()
        items = [_describe(row) for row in rows[:limit]]
        return schemas.ModelPage(items=items, next=items[-1].id if len(rows) > limit else None)

    def delete(self, model: str) -> bool:
        """Its jobs go on, since they hold their own kernels."""
        with writing(self._engine) as connection:
            connection.execute(delete(model_chunks).where(model_chunks.c.model == model))
            return bool(connection.execute(delete(models).where(models.c.id == model)).rowcount)


def _describe(row: Row) -> schemas.Model:
    return schemas.Model.model_validate(row._asdict() | row.summary)
