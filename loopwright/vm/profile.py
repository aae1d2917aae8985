"""Where an executor adds up its kernels' times."""

import threading
from typing import Any


class Profile(threading.local):
    """Each thread has its own, so that one which profiles does not count the runs of others."""

    #: While it is set, runs add to each kernel's [calls, seconds], and may append (sizes, calls).
    timings: list[list[Any]] | None = None
