"""These tests use the mock driver, or with LOOPWRIGHT_TEST_GPU=1 (`make test-gpu`) a real GPU."""

import os
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

from loopwright.cuda.runtime import device
from loopwright.cuda.runtime.driver import Driver

ON_HARDWARE = os.environ.get("LOOPWRIGHT_TEST_GPU") == "1"


@pytest.fixture
def gpu(monkeypatch):
    """The mock, or None on hardware, where a missing GPU fails the test."""
    monkeypatch.setattr(device, "_open", cache(device.Device))  # with an empty pool
    if ON_HARDWARE:
        device.the_device()
        return None
    pytest.importorskip("cuda.bindings")
    from tests.support.gpu.mock_driver import install

    monkeypatch.syspath_prepend(Path(__file__).with_name("startup"))
    return install(monkeypatch.setattr)


@pytest.fixture
def mock(gpu):
    return gpu or pytest.skip("it needs the mock driver")


@pytest.fixture
def calls(gpu, monkeypatch):
    """How often each of the driver's functions has been called."""
    counts, call = Counter(), Driver._call

    def counted(driver, name, *arguments):
        counts[name] += 1
        return call(driver, name, *arguments)

    monkeypatch.setattr(Driver, "_call", counted)
    return counts
