"""A made-up machine, so that tests know each schedule's true speed and never wait for one."""

import hashlib
import json
import operator
import random
import zlib

from loopwright.scheduler.measure.binary import Binary
from loopwright.scheduler.measure.timing import interleave
from loopwright.scheduler.rules.space import Space
from loopwright.scheduler.task import Task
from loopwright.scheduler.tuner import Tuner
from loopwright.target import resolve_target

TARGET = resolve_target("cpu:x86-64-v3")


def scattered(schedule, sizes=()):
    """Between 1 and 3 ms, with no pattern."""
    return 1e-3 * (1 + zlib.crc32(repr((schedule.steps, sizes)).encode()) % 1000 / 500)


class Simulation:
    """Stands in for a Measurer. `faults(step, schedule)` may return a Failure, or raise."""

    cores = 2
    call = staticmethod(operator.call)

    def __init__(self, seconds=scattered, faults=lambda step, schedule: None, noise=0.0):
        self._seconds, self._faults, self._noise = seconds, faults, noise
        self._rng, self._schedules = random.Random(0), {}
        self.slowness = 1.0
        self.compiled, self.checked = [], []

    def start(self):
        pass

    close = start

    def compile(self, schedules, impatient=False):
        self.compiled += schedules
        return [self._faults("compile", s) or self._binary(s) for s in schedules]

    def _binary(self, schedule):
        identity = json.dumps([schedule.dag.workload_key, schedule.steps])
        digest = hashlib.sha256(identity.encode()).digest()
        self._schedules[digest] = schedule
        return Binary(None, (), frozenset(), schedule.to_json(), digest)

    def check(self, problem, binary, expected):
        self.checked.append(self._schedules[binary.digest])
        return self._faults("check", self.checked[-1])

    def time_interleaved(self, problem, binaries, limits, expected):
        schedules = [self._schedules[binary.digest] for binary in binaries]
        for schedule in schedules:
            if failure := self._faults("run", schedule):
                return failure
        kernels = [_Kernel(self, self._seconds(s, problem.sizes)) for s in schedules]
        return interleave(kernels, type(limits)(60, 3, min(limits.max_rounds, 41), bar=limits.bar))

    def disturbed(self, seconds):
        return seconds * self.slowness * (1 + abs(self._rng.gauss(0, self._noise)))


class _Kernel:
    def __init__(self, machine, seconds):
        self._machine, self._seconds = machine, seconds

    def time(self, number):
        return self._machine.disturbed(self._seconds * number)


def tuner_for(dags, store, machine=None, dims=({},), **options):
    tasks = [Task.of(dag, dims) for dag in dags]
    options.setdefault("strategy", "no_model")
    return Tuner(tasks, store, TARGET, 2, measurer=machine or Simulation(), **options)


def borrowed_from(theirs, dag):
    """The default schedule of `dag`, with the decisions in which `theirs` leaves its own."""
    usual = Space(theirs.dag, TARGET, 2, {}).realize({}).values
    return Space(dag, TARGET, 2, {}).realize(dict(theirs.origin.items() - usual.items())).schedule
