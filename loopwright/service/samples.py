"""A model's sample inputs, each an .npz file that is kept under the hash of its bytes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sqlalchemy import delete, func, insert, select

from loopwright.errors import InputError
from loopwright.records.database import writing
from loopwright.service import schemas
from loopwright.service.database import Database, now
from loopwright.service.settings import Limits
from loopwright.service.tables import models, sample_chunks, samples
from loopwright.service.uploads import write_chunks


class Samples:
    def __init__(self, database: Database, limits: Limits) -> None:
        self._engine = database.engine
        self._limits = limits

    def add(
        self, model: str, sample: str, upload: Path, summary: Mapping[str, Any]
    ) -> schemas.Sample:
        """Adding the same bytes again changes nothing."""
        theirs = samples.c.model == model
        this = select(samples).where(theirs, samples.c.id == sample)
        with writing(self._engine) as connection:
            locked = select(models.c.id).where(models.c.id == model).with_for_update()
            if connection.scalar(locked) is None:
                raise InputError("the model was deleted while its sample was being read")
            if connection.execute(this).first() is None:
                count = connection.execute(select(func.count()).where(theirs)).scalar_one()
                self._limits.check("model_samples", count + 1, "the model would have {} samples")
                row = {"model": model, "id": sample, "bytes": upload.stat().st_size}
                connection.execute(
                    insert(samples).values(**row, summary=summary, created=now(connection))
                )
                write_chunks(connection, sample_chunks, upload, model=model, sample=sample)
            stored = connection.execute(this).one()
        return schemas.Sample.model_validate(stored._asdict() | stored.summary)

    def of(self, model: str) -> list[schemas.Sample]:
        """Oldest first."""
        query = select(samples).where(samples.c.model == model)
        with self._engine.connect() as connection:
            rows = connection.execute(query.order_by(samples.c.created, samples.c.id)).all()
        return [schemas.Sample.model_validate(row._asdict() | row.summary) for row in rows]

    def delete(self, model: str, sample: str | None = None) -> int:
        """One sample of the model, or else all of them."""
        rows, chunks = [samples.c.model == model], [sample_chunks.c.model == model]
        if sample is not None:
            rows.append(samples.c.id == sample)
            chunks.append(sample_chunks.c.sample == sample)
        with writing(self._engine) as connection:
            connection.execute(select(models.c.id).where(models.c.id == model).with_for_update())
            connection.execute(delete(sample_chunks).where(*chunks))
            return connection.execute(delete(samples).where(*rows)).rowcount
