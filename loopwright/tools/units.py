"""Quantities as people read them."""

from collections.abc import Mapping


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for scale, unit in ((1e9, "ns"), (1e6, "us"), (1e3, "ms")):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.1f} s"


def gigaflops(flops: float, seconds: float | None) -> str:
    return f"{flops / seconds / 1e9:.1f}" if flops and seconds else "-"


def sizes(dims: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in dims.items())


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.{1 if share < 0.0995 else 0}%}"
