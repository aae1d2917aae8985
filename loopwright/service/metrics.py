"""Prometheus metrics. Requests are counted by each process; the rest is read from the database."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import func, select

from loopwright.service.context import Service
from loopwright.service.database import OUTAGES, now
from loopwright.service.schemas import State
from loopwright.service.tables import jobs

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5, 10, 60)


class Metrics:
    def __init__(self, service: Service) -> None:
        self._registry = CollectorRegistry()
        self._requests = Histogram(
            "loopwright_request_seconds",
            "Time to answer a request.",
            ["route", "status"],
            registry=self._registry,
            buckets=BUCKETS,
        )
        self._series: dict[tuple[str, int], Any] = {}
        ProcessCollector(registry=self._registry)
        self._registry.register(_Shared(service))

    def observe(self, route: str, status: int, seconds: float) -> None:
        if (route, status) not in self._series:
            self._series[route, status] = self._requests.labels(route, str(status))
        self._series[route, status].observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _Shared(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        try:
            found = [*self._of_jobs(), self._of_workers()]
        except OUTAGES:
            found = []
        yield GaugeMetricFamily("loopwright_database_up", "Whether it answers.", bool(found))
        yield from found

    def _of_jobs(self) -> Iterator[Metric]:
        totals = (func.count(), func.sum(jobs.c.trials), func.sum(jobs.c.seconds))
        query = select(jobs.c.state, *totals, func.min(jobs.c.created)).group_by(jobs.c.state)
        with self._service.database.engine.connect() as connection:
            rows = {state: rest for state, *rest in connection.execute(query)}
            waited = now(connection) - rows["queued"][3] if "queued" in rows else 0.0
        counts = GaugeMetricFamily("loopwright_jobs", "Jobs in each state.", labels=["state"])
        for state in get_args(State):
            counts.add_metric([state], rows[state][0] if state in rows else 0)
        trials, seconds = (sum(row[place] for row in rows.values()) for place in (1, 2))
        yield counts
        yield CounterMetricFamily("loopwright_trials", "Candidates that jobs measured.", trials)
        yield CounterMetricFamily("loopwright_tuning_seconds", "Time that jobs used.", seconds)
        yield GaugeMetricFamily("loopwright_queue_age_seconds", "Of the oldest queued job.", waited)

    def _of_workers(self) -> Metric:
        live = GaugeMetricFamily("loopwright_workers", "Live workers.", labels=["target", "state"])
        workers = self._service.fleet.workers()
        counts = Counter((w.target, "idle" if w.job is None else "busy") for w in workers)
        for target in sorted({self._service.target, *(worker.target for worker in workers)}):
            for state in ("idle", "busy"):
                live.add_metric([target, state], counts[target, state])
        return live
