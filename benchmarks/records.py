"""How fast `best` answers from a large store, directly and through one API process.

Each database is filled twice, with --count records and with a tenth as many, and the two are
asked in turns. PostgreSQL is a private server, started from the binaries that are installed.
"""

import dataclasses
import http.client
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from report import Report, milliseconds, note, parser_for, verdict

import loopwright as lw
from loopwright.records import Record, open_store
from loopwright.tools.workloads import matmul

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.support.postgres import Postgres

TARGETS = ["cpu:znver3", "cpu:skylake-avx512"]


def templates(count: int) -> list[Record]:
    """A record of each workload, with a real schedule."""
    found = []
    for number in range(count):
        dag = matmul(lw.dim("m"), 64 + number, 256)
        schedule = lw.Schedule(dag).split("c", "j", 16).split("c", "i", 6).split("c", "k", 128)
        at = {"target": TARGETS[0], "threads": 2, "dims": {"m": 1}}
        found.append(Record.of(schedule, **at, latency_seconds=1))
    return found


def fill(store, models: list[Record], count: int) -> None:
    """As in tuning, a few workloads have most of the history, and a tenth of it is checked."""
    rng, start = random.Random(0), time.perf_counter()
    slots = [(model, target) for model in models for target in TARGETS]
    weights = [1 / (place + 1) for place in range(len(slots))]
    chosen = slots + rng.choices(slots, weights, k=max(count - len(slots), 0))
    for first in range(0, len(chosen), 20_000):
        store.add(
            dataclasses.replace(
                model,
                target=target,
                sizes=(rng.choice([1, 16, 128]),),
                latency_seconds=rng.uniform(1e-4, 1e-2),
                status="checked" if place < len(slots) or rng.random() < 0.1 else "measured",
            )
            for place, (model, target) in enumerate(chosen[first : first + 20_000], first)
        )
    note(f"{store.location}: {store.count():,} records in {time.perf_counter() - start:.0f} s")


def lookups(stores, keys: list[str], count: int) -> list[list[float]]:
    rng, times = random.Random(1), [[] for _ in stores]
    for _ in range(count):
        key, target = rng.choice(keys), rng.choice(TARGETS)
        for store, found in zip(stores, times, strict=True):
            start = time.perf_counter()
            best = store.best(key, target)
            found.append(time.perf_counter() - start)
            assert best.workload_key == key
    return times


def client(port: int, keys: list[str], seed: int, until: float) -> tuple[list[float], int]:
    rng, times, errors = random.Random(seed), [], 0
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    while (start := time.perf_counter()) < until:
        key = rng.choice(keys)
        try:
            connection.request("GET", f"/v1/workloads/{key}/best?target={rng.choice(TARGETS)}")
            response = connection.getresponse()
            errors += key.encode() not in response.read() or response.status != 200
        except (OSError, http.client.HTTPException):
            errors += 1
            connection.close()
        times.append(time.perf_counter() - start)
    connection.close()
    return times, errors


def load(location: str, keys: list[str], args) -> dict:
    """One client alone, and then many at once, from this process on the same machine."""
    command = [sys.executable, "-m", "loopwright", "serve", "--port=0", "--workers=0"]
    with subprocess.Popen([*command, "--records", location], stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline().rpartition(b":")[2])
            client(port, keys[:1], 0, time.perf_counter() + 0.1)  # the first request imports
            alone, failed = client(port, keys, 0, time.perf_counter() + args.seconds / 2)
            start = time.perf_counter()
            with ThreadPoolExecutor(args.clients) as pool:
                until = start + args.seconds
                runs = list(pool.map(lambda n: client(port, keys, n, until), range(args.clients)))
            rate = sum(len(times) for times, _ in runs) / (time.perf_counter() - start)
        finally:
            server.terminate()
    errors, slow = failed + sum(errors for _, errors in runs), np.percentile(alone, 99)
    return {
        "HTTP p99, one client": f"{milliseconds(slow)} {verdict(slow < 0.01)}",
        f"requests a second, {args.clients} clients": f"{rate:.0f} {verdict(rate >= 500)}",
        "errors": errors,
    }


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add(
        "--databases", nargs="+", choices=["sqlite", "postgresql"], default=["sqlite", "postgresql"]
    )
    add("--count", type=int, default=1_000_000)
    add("--workloads", type=int, default=2000)
    add("--lookups", type=int, default=5000)
    add("--clients", type=int, default=32)
    add("--seconds", type=float, default=10, help="of load on the API; 0 leaves it out")
    args = parser.parse_args()
    report, models = Report(args), templates(args.workloads)
    keys = [model.workload_key for model in models]
    report.table(f"Milliseconds for `best` among {args.count:,} records")
    for kind in args.databases:
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            places = [f"{folder}/small.db", f"{folder}/large.db"]
            if kind == "postgresql":
                server = stack.enter_context(Postgres())
                places = [server.new_database() for _ in places]
            stores = [stack.enter_context(open_store(place, create=True)) for place in places]
            for store, count in zip(stores, (args.count // 10, args.count), strict=True):
                fill(store, models, count)
            small, large = (np.percentile(t, [50, 99]) for t in lookups(stores, keys, args.lookups))
            growth = large[1] / small[1]
            cells = {
                "database": kind,
                "median": milliseconds(large[0]),
                "p99": f"{milliseconds(large[1])} {verdict(large[1] < 0.01)}",
                "p99 against a tenth of the records": f"{growth:.2f}x {verdict(growth <= 2)}",
            }
            report.row(cells | (load(places[1], keys, args) if args.seconds else {}))


if __name__ == "__main__":
    main()
