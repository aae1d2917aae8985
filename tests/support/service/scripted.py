"""Stands in for `loopwright.service.tuning`, so that tests of the queue need no measuring.

A trial is a short sleep and one real record. A job's seed picks a fault.
"""

import os
import signal
import time

from sqlalchemy import select

from loopwright.errors import InputError
from loopwright.loop_state import Schedule
from loopwright.records import Record
from loopwright.records.database import reporting
from loopwright.scheduler.task import Task
from loopwright.service.handlers import store_at
from loopwright.service.tables import specs
from loopwright.system.process_main import STOP, note
from loopwright.target import host_target

TRIAL_SECONDS = 0.05
CRASHES, KILLS_WORKER, IGNORES_STOP, IS_REFUSED, MEETS_BUG, AWAITS_STOP = range(1001, 1007)


def run_round(database, job, places, threads, seconds, trials):
    store = store_at(database)
    with reporting(store.location), store.engine.connect() as connection:
        spec = connection.scalar(select(specs.c.spec).where(specs.c.job == job))
    _misbehave(spec["seed"])
    tasks = {place: Task.from_json(spec["tasks"][place]) for place in places}
    kernels = {
        place: {"place": place, "trials": 0, "settled": False, "error": None}
        | {"timings": [(None, None)] * len(task.points)}
        for place, task in tasks.items()
    }
    report = {"seconds": 0.0, "trials": 0, "kernels": list(kernels.values())}
    if spec["seed"] == AWAITS_STOP:  # its one record shows that it was told, and not just killed
        note(report | {"trials": 1})
        STOP.wait()
        _store_trial(store, tasks[places[0]], threads, f"job:{job}")
    started = time.monotonic()
    while not STOP.is_set() and report["seconds"] < seconds and report["trials"] != trials:
        time.sleep(TRIAL_SECONDS)
        place = places[report["trials"] % len(places)]
        kernels[place]["timings"] = _store_trial(store, tasks[place], threads, f"job:{job}")
        kernels[place]["trials"] += 1
        report["trials"] += 1
        report["seconds"] = time.monotonic() - started
        note(report)
    return report


def _store_trial(store, task, threads, origin):
    """Each trial of a kernel is a little faster than the one before."""
    latency = 1e-3 * (1 + 20 / (10 + store.count(task.dag.workload_key, origin)))
    fields = {"target": host_target().name, "threads": threads, "status": "checked"}
    store.add(
        [
            Record.of(Schedule(task.dag), dims=task.named(s), latency_seconds=latency, **fields)
            for s in task.points
        ],
        origin,
    )
    return [(3e-3, latency)] * len(task.points)


def _misbehave(seed):
    if seed == CRASHES:
        os.abort()
    elif seed == KILLS_WORKER:
        os.kill(os.getppid(), signal.SIGKILL)  # the worker that the test started
        os.abort()
    elif seed == IGNORES_STOP:
        note({"seconds": 0.0, "trials": 1, "kernels": []})
        time.sleep(3600)
    elif seed == IS_REFUSED:
        raise InputError("every trial failed: <b>no</b> luck")
    elif seed == MEETS_BUG:
        raise ZeroDivisionError("oops")


def release():
    pass


def core_peak():
    return 5e10
