"""From a name such as "cpu:skylake-avx512" to a target."""

import re

from loopwright.errors import InputError, suggest
from loopwright.target.cuda import CUDA_TARGETS, cuda_target
from loopwright.target.description import MICROARCHITECTURES, Target, architecture_of, describe
from loopwright.target.host import host_target, host_triple

TARGET_NAMES = (*(f"cpu:{cpu}" for cpu in MICROARCHITECTURES), *CUDA_TARGETS)


def resolve_target(target: str | Target | None = None) -> Target:
    """None or "cpu" is this machine; others are "cpu:NAME", or "cpu:NAME@TRIPLE" for another OS."""
    if isinstance(target, Target):
        return target
    if not isinstance(target, str | None):
        raise InputError(
            f"target= takes one name, such as 'cpu:x86-64-v3', not {target!r:.80}; "
            "only lw.compile takes a list"
        )
    if target is None or target in ("cpu", "cpu:native"):
        return host_target()
    if target.startswith("cuda"):
        return cuda_target(target)
    name, _, triple = target.partition("@")
    if name not in TARGET_NAMES:
        raise InputError(
            f"unknown target {name!r}; {suggest(name, ['cpu', 'cuda', *TARGET_NAMES])} "
            "(`loopwright target --list` names them all)"
        )
    cpu = name.removeprefix("cpu:")
    architecture = "aarch64" if "neon" in MICROARCHITECTURES[cpu][0] else "x86_64"
    if not triple:
        triple = _usual_triple(cpu, architecture)
    elif not re.fullmatch(r"\w+(-[\w.]+){2,3}", triple) or architecture_of(triple) != architecture:
        example = f"{architecture}-unknown-linux-gnu"
        raise InputError(f"{name} needs a triple such as {example!r} after '@', not {triple!r}")
    return describe(cpu, triple)


def _usual_triple(cpu: str, architecture: str) -> str:
    if architecture_of(host_triple()) == architecture:
        return host_triple()
    return "arm64-apple-darwin" if cpu.startswith("apple") else f"{architecture}-unknown-linux-gnu"
