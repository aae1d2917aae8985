"""Bringing a database's tables up to date. Alembic is imported only when there is work for it."""

import threading
from pathlib import Path

import sqlalchemy as sa

from loopwright.errors import UnsupportedError
from loopwright.records.database import choose_journal, describe, writing

_ALEMBIC = threading.Lock()  # its `op` and `context` are global


def revision_of(engine: sa.Engine, version_table: str) -> str | None:
    with engine.connect() as connection:
        if not sa.inspect(connection).has_table(version_table):
            return None
        table = sa.table(version_table, sa.column("version_num", sa.String))
        revision: str | None = connection.scalar(sa.select(table.c.version_num))
        return revision


def migrate(engine: sa.Engine, folder: Path, version_table: str, head: str) -> None:
    """Run the revisions in `folder` up to `head`, all or none, while other processes wait."""
    if (current := revision_of(engine, version_table)) == head:
        return
    from alembic import command, config, script

    settings = config.Config()
    settings.set_main_option("script_location", str(folder).replace("%", "%%"))
    known = script.ScriptDirectory.from_config(settings).walk_revisions()
    if current is not None and current not in {revision.revision for revision in known}:
        raise UnsupportedError(
            f"{describe(engine.url)} was written by a later Loopwright (schema {current}, "
            f"where this one reads up to {head}); upgrade Loopwright"
        )
    choose_journal(engine)
    with _ALEMBIC, writing(engine, alone=True) as connection:
        settings.attributes.update(connection=connection, version_table=version_table)
        command.upgrade(settings, head)


def run_environment() -> None:
    """The body of a migration folder's env.py."""
    from alembic import context

    context.configure(**context.config.attributes, render_as_batch=True)
    context.run_migrations()
