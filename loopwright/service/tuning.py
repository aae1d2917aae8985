"""A worker's rounds. This runs in the worker's child process, which keeps one job's tuner."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from sqlalchemy import select

from loopwright.errors import UnsupportedError
from loopwright.loop_state import Schedule
from loopwright.options import Options
from loopwright.records.database import reporting
from loopwright.scheduler.task import Task, TuneResult
from loopwright.scheduler.tuner import Tuner
from loopwright.service.handlers import store_at
from loopwright.service.tables import jobs, kernels, specs
from loopwright.system.process_main import STOP, note
from loopwright.system.timing_lock import machine_lock
from loopwright.target import resolve_target

NOTE_SECONDS = 0.5


class _Session:
    """A tuner, whose processes and cost model are worth keeping from round to round."""

    def __init__(self, database: str, job: str, threads: int) -> None:
        store = store_at(database)
        with reporting(store.location), store.engine.connect() as connection:
            spec = connection.execute(select(specs.c.spec).where(specs.c.job == job)).scalar_one()
            target = connection.execute(select(jobs.c.target).where(jobs.c.id == job)).scalar_one()
            so_far = select(kernels.c.timings).where(kernels.c.job == job).order_by(kernels.c.place)
            # A tuner compares with the bests that it found stored, but a job with its own start.
            self.gains = [list(map(_gain, timings)) for timings in connection.scalars(so_far)]
        if spec["format"] != 1:
            raise UnsupportedError("the job was made by a later Loopwright; upgrade this worker")
        self.tasks = [Task.from_json(task) for task in spec["tasks"]]
        self.trials = dict.fromkeys(range(len(self.tasks)), 0)  # before the current round
        self.resources = ExitStack()
        self.tuner = self.resources.enter_context(
            Tuner(
                self.tasks,
                store,
                resolve_target(target),
                threads,
                seed=spec["seed"],
                initial=[Schedule.from_json(self.tasks[0].dag, s) for s in spec["initial"]],
                options=Options.from_job(spec),
                origin=f"job:{job}",
            )
        )

    def run(self, places: Sequence[int], seconds: float, trials: int | None) -> dict[str, Any]:
        noted = 0.0

        def progress(result: TuneResult) -> None:
            nonlocal noted
            if time.monotonic() - noted > NOTE_SECONDS:
                note(self._describe(result, places))
                noted = time.monotonic()

        result = self.tuner.run(
            seconds=seconds, trials=trials, among=places, should_stop=STOP.is_set, progress=progress
        )
        report = self._describe(result, places)
        is_over = result.stopped in ("exhausted", "converged")
        for kernel in report["kernels"]:
            self.trials[kernel["place"]] += kernel["trials"]
            kernel["settled"] |= is_over
        return report

    def _describe(self, result: TuneResult, places: Sequence[int]) -> dict[str, Any]:
        """What `Rounds.report` takes: the round so far."""
        found = {(k.workload_key, tuple(k.dims.values())): k for k in result.kernels}
        reports = []
        for place in places:
            task = self.tasks[place]
            points = [found[task.dag.workload_key, sizes] for sizes in task.points]
            timings = [
                (k.first_seconds and k.first_seconds * gain, k.best_seconds)
                for k, gain in zip(points, self.gains[place], strict=True)
            ]
            reports.append(
                {
                    "place": place,
                    "trials": points[0].trials - self.trials[place],
                    "timings": timings,
                    "settled": points[0].exhausted,
                    # Any later lines are a traceback, with the paths of the worker's files.
                    "error": next((k.error.partition("\n")[0] for k in points if k.error), None),
                }
            )
        return {"seconds": result.seconds, "trials": result.trials, "kernels": reports}


def _gain(timing: dict[str, Any]) -> float:
    best = timing.get("best_seconds")
    return float(timing["first_seconds"] / best) if best else 1.0


_open: dict[str, _Session] = {}  # at most one, by its job


def run_round(
    database: str, job: str, places: list[int], threads: int, seconds: float, trials: int | None
) -> dict[str, Any]:
    if job not in _open:
        release()
        _open[job] = _Session(database, job, threads)
    try:
        return _open[job].run(places, seconds, trials)
    except BaseException:
        release()  # the next round starts afresh from the records
        raise


def release() -> None:
    while _open:
        _open.popitem()[1].resources.close()


def core_peak() -> float:
    from loopwright.tools.roofline import peak_flops

    with machine_lock():
        return peak_flops(threads=1)
