"""What the kernels' times say about a whole model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Json = Mapping[str, Any]


def summarize_kernels(dims: Sequence[Json], kernels: Sequence[Json]) -> dict[str, Any]:
    """The fields of a job that follow from its kernels."""
    timings = [timing for kernel in kernels for timing in kernel["timings"]]
    runs = []
    for place, sizes in enumerate(dims):
        first, best = (_one_run(timings, place, f"{when}_seconds") for when in ("first", "best"))
        speedup = first / best if first and best else None
        runs.append(
            {"dims": sizes, "first_seconds": first, "best_seconds": best, "speedup": speedup}
        )
    measured = [all(t.get("best_seconds") for t in kernel["timings"]) for kernel in kernels]
    return {"runs": runs, "kernels_total": len(kernels), "kernels_measured": sum(measured)}


def _one_run(timings: Sequence[Json], place: int, field: str) -> float | None:
    """None until every kernel of that run has been timed."""
    used = [(calls, t.get(field)) for t in timings for at, calls in t["scenarios"] if at == place]
    if any(seconds is None for _, seconds in used):
        return None
    return sum(calls * (seconds or 0.0) for calls, seconds in used)


def since_first_job(kernels: Sequence[Json], history: Iterable[Json]) -> list[Json]:
    """The kernels, with the earliest first time and the latest best time that `history` has.

    A job starts from the stored bests, so by itself it shows only what it added to them.
    `history` holds the kernels of jobs, oldest first.
    """
    known: dict[tuple[Any, ...], dict[str, float]] = {}
    for kernel in history:
        for timing in kernel["timings"]:
            if best := timing.get("best_seconds"):
                first = {"first_seconds": timing["first_seconds"]}
                known.setdefault(_slot(kernel, timing), first)["best_seconds"] = best
    return [
        {**kernel, "timings": [t | known.get(_slot(kernel, t), {}) for t in kernel["timings"]]}
        for kernel in kernels
    ]


def _slot(kernel: Json, timing: Json) -> tuple[Any, ...]:
    return kernel["workload_key"], *timing["dims"].values()
