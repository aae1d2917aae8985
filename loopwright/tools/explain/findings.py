"""The sentences that an explanation opens with: what is slow, why, and what to try."""

from loopwright.tools.explain.report import Explanation, KernelReport
from loopwright.tools.units import duration, percent

NEAR_LIMIT = 0.6  # of the roofline: past it, a better schedule has little left to gain
SHORT_CALL_SECONDS = 3e-6  # a shorter call is mostly the cost of making it
NOTABLE_SHARE = 0.1


def findings(explanation: Explanation) -> list[str]:
    if explanation.seconds is None:
        return [
            f"Nothing was timed, since this machine cannot run code for {explanation.target}.",
            "Run `loopwright explain` on such a machine to see what is slow.",
        ]
    timed = [kernel for kernel in explanation.kernels if kernel.seconds]
    if not timed:
        return [f"One run takes {duration(explanation.seconds)}, and calls no kernel."]
    slowest = max(timed, key=lambda kernel: kernel.seconds or 0)
    return [
        _what(explanation, slowest),
        _why(explanation, slowest),
        _advice(explanation, slowest),
    ]


def _what(explanation: Explanation, slowest: KernelReport) -> str:
    run = f"One run takes {duration(explanation.seconds)}"
    if len(explanation.kernels) == 1:
        return f"{run}, in the one kernel {slowest.name}."
    calls = f" in {slowest.calls} calls" * (slowest.calls > 1)
    return (
        f"{run}. The slowest of its {len(explanation.kernels)} kernels is {slowest.name}, "
        f"with {percent(explanation.share(slowest))} of their time{calls}."
    )


def _is_short(kernel: KernelReport) -> bool:
    return (kernel.seconds or 0) < SHORT_CALL_SECONDS * kernel.calls


def _why(explanation: Explanation, kernel: KernelReport) -> str:
    if kernel.source == "routine":
        return "That is a fixed routine, which has no schedule to tune."
    if _is_short(kernel):
        return "It has so little to do that the cost of a call decides its time."
    resource, reached = explanation.bound(kernel)
    if reached is None:
        return f"It runs a {kernel.source} schedule; the limits of this device were not measured."
    limit = "the float32 arithmetic of the cores"
    if resource == "memory":
        has_cold_weights = explanation.cold_weights and kernel.work.weight_bytes
        limit = "reading weights from memory" if has_cold_weights else "moving its data"
    if reached >= NEAR_LIMIT:
        return f"It is limited by {limit}, and runs at {percent(reached)} of that limit."
    return (
        f"Its limit is {limit}, but its {kernel.source} schedule reaches only "
        f"{percent(reached)} of that."
    )


def _advice(explanation: Explanation, slowest: KernelReport) -> str:
    if _is_short(slowest):
        return "Give each run more work, such as a larger batch."
    untuned = [k for k in explanation.kernels if k.source in ("default", "borrowed")]
    share = sum(explanation.share(kernel) or 0 for kernel in untuned)
    if share >= NOTABLE_SHARE:
        return (
            f"Try `loopwright tune` with the same sizes and threads: {percent(share)} of the time "
            "is in kernels that have not been tuned."
        )
    if slowest.source == "routine":
        return "Only a change to the model, or smaller inputs, will shorten it."
    resource, reached = explanation.bound(slowest)
    if reached is None or reached < NEAR_LIMIT:
        return "Try `loopwright tune` for longer, at these very sizes; it goes on from the records."
    other = "a larger batch" if resource == "memory" else "more threads"
    return (
        f"A better schedule has little left to gain. Try {other}, or narrower types, which "
        "`loopwright tune --tolerance` chooses for a model."
    )
