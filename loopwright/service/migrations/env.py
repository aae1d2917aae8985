"""Alembic runs this file for the service's tables; `service.database.Database` starts it."""

from loopwright.records.migrating import run_environment

run_environment()
