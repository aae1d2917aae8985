"""Keeps tests away from the user's own records and caches, and lends them PostgreSQL."""

import os
import uuid

import pytest

from tests.postgres import Postgres, find_binaries


@pytest.fixture(scope="session", autouse=True)
def private_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loopwright")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPWRIGHT_RECORDS", str(folder / "records.db"))
        patch.setenv("LOOPWRIGHT_CACHE", str(folder / "cache"))
        patch.setenv("LOOPWRIGHT_LOCK", str(folder / "timing.lock"))
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        patch.delenv("LOOPWRIGHT_TOKEN", raising=False)
        yield folder


@pytest.fixture(autouse=True)
def private_records(private_folder):
    """No test sees what another one tuned into the default records."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPWRIGHT_RECORDS", str(private_folder / f"{uuid.uuid4().hex}.db"))
        yield


@pytest.fixture(scope="session")
def postgres():
    if find_binaries() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()
