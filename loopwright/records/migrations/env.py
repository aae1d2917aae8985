"""Alembic runs this file; `loopwright.records.migrating.migrate` starts it."""

from loopwright.records.migrating import run_environment

run_environment()
