"""Chooses the tests that this machine's hardware can run, and lets none of them skip in CI.

It also keeps tests away from the user's own records and caches, and lends them PostgreSQL.
"""

import os
import platform
import signal
import uuid

import pytest

from tests.support.postgres import Postgres, find_binaries

# Markers for hardware, which cannot be installed, and whether this machine has it.
HARDWARE = {
    "gpu": os.environ.get("LOOPWRIGHT_TEST_GPU") == "1",
    "x86_64": platform.machine() == "x86_64",
}


def pytest_configure(config):
    for name in HARDWARE:
        config.addinivalue_line("markers", f"{name}: deselected on a machine without this hardware")


def pytest_collection_modifyitems(config, items):
    def can_run(item):
        return all(HARDWARE.get(marker.name, True) for marker in item.iter_markers())

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


def fail_if_skipped_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        file, line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"{file}:{line}: no test may skip in CI. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))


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


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A shell starts a background job with SIGINT ignored, and its children inherit that. The tests
    that send the signal, here or to a child, would then wait for ever."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(autouse=True)
def private_records(private_folder):
    """No test sees what another one tuned into the default records."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPWRIGHT_RECORDS", str(private_folder / f"{uuid.uuid4().hex}.db"))
        yield


@pytest.fixture(scope="session")
def postgres():
    if find_binaries() is None:
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()
