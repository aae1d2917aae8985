"""From a name such as "cpu:skylake-avx512" to a target."""

import re

from loopwright.errors import InputError, suggest
from loopwright.target.cuda import cuda_target
from loopwright.target.description import MICROARCHITECTURES, Target, architecture_of, describe
from loopwright.target.host import host_target, host_triple


def resolve_target(target: str | Target | None = None) -> Target:
    """None or "cpu" is this machine; others are "cpu:NAME", or "cpu:NAME@TRIPLE" for another OS."""
    if isinstance(target, Target):
        return target
    if target is None or target == "cpu":
        return host_target()
    if str(target).startswith("cuda"):
        return cuda_target(str(target))
    name, _, triple = str(target).partition("@")
    known = {f"cpu:{cpu}": cpu for cpu in MICROARCHITECTURES}
    if name not in known:
        raise InputError(f"unknown target {name!r}; {suggest(name, ['cpu', 'cuda', *known])}")
    cpu = known[name]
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
