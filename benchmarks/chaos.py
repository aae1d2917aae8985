"""Workers on PostgreSQL finish their jobs while they are killed and the database crashes.

Everything runs on this machine, on loopback: a private PostgreSQL server, one API process, and
workers that really tune. Records are copied out before every blow, and must all be there at the
end, once each. The exit status is 1 if anything was lost.
"""

import random
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from report import Report, note, parser_for, verdict

from loopwright.records import Record

sys.path.append(str(Path(__file__).resolve().parent.parent))
from tests.support.postgres import Postgres
from tests.support.service.harness import Server, Worker

SETTINGS = {"LOOPWRIGHT_MAX_SILENCE_SECONDS": "5"}


def all_jobs(server: Server) -> list[dict]:
    return server.get("/v1/jobs", limit=500)["items"]


def exported(server: Server) -> list[str]:
    return server.http.get("/v1/records").raise_for_status().text.splitlines()


def await_trials(server: Server, trials: float, deadline: float, supervise) -> None:
    """Until that many trials are done, or no job is left, or the time is up."""
    while time.monotonic() < deadline:
        jobs = all_jobs(server)
        if sum(job["trials"] for job in jobs) >= trials or all(job["finished"] for job in jobs):
            return
        supervise()
        time.sleep(0.2)


def run(args) -> tuple[dict, bool]:
    rng, start = random.Random(args.seed), time.monotonic()
    deadline = start + args.timeout
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(durable=True))
        url = postgres.new_database()
        server = stack.enter_context(Server(url, **SETTINGS))
        workers = [stack.enter_context(Worker(url, **SETTINGS)) for _ in range(args.workers)]

        def supervise() -> None:
            """Replace the killed, and any that could not start while the database was down."""
            for place, worker in enumerate(workers):
                if worker.process.poll() is not None:
                    workers[place] = stack.enter_context(Worker(url, **SETTINGS))

        for number in range(args.jobs):
            workload = {"op": "matmul", "m": 40 + number, "n": 64, "k": 48}
            server.submit(workload=workload, trials=args.trials)

        blows = ["kill"] * args.kills + ["restart"] * args.restarts
        rng.shuffle(blows)
        seen, landed = set(), Counter()
        for number, blow in enumerate(blows, start=1):
            # Blows are spread over the work, not over the time, so that they land on running jobs.
            due = 0.9 * args.jobs * args.trials * number / (len(blows) + 1)
            await_trials(server, due, deadline, supervise)
            time.sleep(rng.uniform(0, 0.3))
            seen.update(exported(server))
            busy = {w["pid"] for w in server.get("/v1/workers")["items"] if w["job"]}
            if blow == "restart":
                postgres.restart("immediate")
                landed[blow] += bool(busy)
            else:
                victim = rng.choice([w for w in workers if w.pid in busy] or workers)
                victim.kill()
                landed[blow] += victim.pid in busy
                supervise()
            note(f"{time.monotonic() - start:.0f} s: {blow} ({number} of {len(blows)})")
        await_trials(server, float("inf"), deadline, supervise)

        jobs, lines = all_jobs(server), exported(server)
        bests = [server.http.get(f"/v1/workloads/{job['workload_keys'][0]}/best") for job in jobs]
    for job in jobs:
        if job["state"] != "succeeded":
            note(f"job {job['id']} is {job['state']}: {job['error'] or job['waiting']}")
    # A schedule is measured once; only confirming it adds another record.
    trials = [r for r in map(Record.from_line, lines) if r.status in ("measured", "failed")]
    doubled = len(lines) - len(set(lines))
    doubled += len(trials) - len({(r.workload_key, r.schedule_json) for r in trials})
    succeeded = sum(
        j["state"] == "succeeded" and b.is_success for j, b in zip(jobs, bests, strict=True)
    )
    lost = len(seen.difference(lines))
    holds = (succeeded, lost, doubled) == (args.jobs, 0, 0)
    cells = {
        "workers": args.workers,
        "kills (of a busy worker)": f"{args.kills} ({landed['kill']})",
        "database crashes (during a job)": f"{args.restarts} ({landed['restart']})",
        "jobs that succeeded": f"{succeeded} of {args.jobs}",
        "records": len(lines),
        "lost": lost,
        "doubled": doubled,
        "seconds": round(time.monotonic() - start),
        "verdict": verdict(holds),
    }
    return cells, holds


def main() -> None:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--workers", type=int, default=3)
    add("--jobs", type=int, default=30, help="at most 500")
    add("--trials", type=int, default=12, help="of each job")
    add("--kills", type=int, default=20)
    add("--restarts", type=int, default=1)
    add(
        "--timeout",
        type=float,
        default=900,
        help="seconds after which unfinished jobs count as lost",
    )
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    report = Report(args)
    cells, holds = run(args)
    report.table("Jobs through kills and crashes")
    report.row(cells)
    sys.exit(not holds)


if __name__ == "__main__":
    main()
