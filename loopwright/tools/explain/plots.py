"""The two plots of an explanation, as SVG. Their colours come from the page's style sheet."""

import math
from collections.abc import Callable
from html import escape

from loopwright.tools.explain.report import Explanation, KernelReport
from loopwright.tools.units import duration, percent

WIDTH, HEIGHT = 560, 340
_BARS = 12


def svg(label: str, height: float, parts: list[str]) -> str:
    attributes = f'viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{label}"'
    return f"<svg {attributes}>{''.join(parts)}</svg>"


def _link(place: int, kernel: KernelReport, tip: str, *parts: str) -> str:
    opening = f'<a href="#kernel-{place}" class="{kernel.source}"><title>{escape(tip)}</title>'
    return f"{opening}{''.join(parts)}</a>"


def svg_text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def svg_line(kind: str, *points: tuple[float, float]) -> str:
    return f'<polyline class="{kind}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>'


def time_plot(explanation: Explanation) -> str:
    """A bar for each of the slowest kernels. Its solid part is what the roofline would take."""
    shown = explanation.kernels[:_BARS]
    left, room, step = 190, 270, HEIGHT / _BARS
    longest = max(kernel.seconds or 0 for kernel in shown) or 1
    parts = []
    for place, kernel in enumerate(shown):
        y, length = place * step, room * (kernel.seconds or 0) / longest
        solid = length * min(explanation.bound(kernel)[1] or 0, 1)
        bar = f'x="{left}" y="{y + 5:.1f}" height="18" rx="2"'
        name = kernel.name if len(kernel.name) <= 27 else kernel.name[:26] + "…"
        share = f"{duration(kernel.seconds)}, {percent(explanation.share(kernel))}"
        shapes = (
            svg_text(left - 8, y + 18, name, "end"),
            f'<rect {bar} width="{max(length, 1):.1f}" opacity="0.35"/>',
            f'<rect {bar} width="{solid:.1f}"/>',
            svg_text(left + length + 6, y + 18, share),
        )
        parts.append(_link(place, kernel, kernel.name, *shapes))
    return svg("Time of each kernel", step * len(shown), parts)


def log_axis(
    values: list[float], start: float, end: float
) -> tuple[Callable[[float], float], range]:
    """From a value to its position, and the powers of ten that the axis spans."""
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values) * 1.2))

    def position(value: float) -> float:
        return start + (math.log10(value) - low) / (high - low) * (end - start)

    return position, range(low, high + 1)


def roofline_plot(explanation: Explanation) -> str:
    """Speed against arithmetic intensity, under the limits of the caches, memory and FMA units."""
    roofline = explanation.roofline
    assert roofline is not None
    peak = roofline.flops_per_second / 1e9
    slopes = {
        "cache": roofline.cache_bytes_per_second / 1e9,
        "memory": roofline.memory_bytes_per_second / 1e9,
    }
    points = [
        (place, k, k.work.flops / k.work.nbytes, k.work.flops / k.seconds / 1e9)
        for place, k in enumerate(explanation.kernels)
        if k.seconds and k.work.flops and k.work.nbytes
    ]
    left, right, top, bottom = 52, WIDTH - 22, 12, HEIGHT - 40
    ridges = [peak / slope for slope in slopes.values()]
    x, across = log_axis([0.1, 100, *ridges, *(point[2] for point in points)], left, right)
    y, up = log_axis([peak / 20, peak, *(point[3] for point in points)], bottom, top)
    parts = [svg_text((left + right) / 2, HEIGHT - 4, "operations per byte", "middle")]
    parts.append(f'<g transform="rotate(-90)">{svg_text(-bottom / 2, 11, "GFLOP/s", "middle")}</g>')
    for tick in (10.0**power for power in across):
        parts += [svg_line("grid", (x(tick), top), (x(tick), bottom))]
        parts += [svg_text(x(tick), bottom + 16, f"{tick:g}", "middle")]
    for tick in (10.0**power for power in up):
        parts += [svg_line("grid", (left, y(tick)), (right, y(tick)))]
        parts += [svg_text(left - 6, y(tick) + 4, f"{tick:g}", "end")]
    for name, slope in slopes.items():
        first = max(10.0 ** across[0], 10.0 ** up[0] / slope)
        start = x(first), y(first * slope)
        parts.append(svg_line(f"roof {name}", start, (x(peak / slope), y(peak)), (right, y(peak))))
        parts.append(
            svg_text(
                start[0] + 14,
                start[1] + 7 - 14 * (start[1] > bottom - 8),
                f"{name} {slope:.0f} GB/s",
            )
        )
    parts.append(svg_text(right - 4, y(peak) - 14, f"peak {peak:.0f} GFLOP/s", "end"))
    for place, kernel, intensity, speed in points:
        radius = 3 + 9 * math.sqrt(explanation.share(kernel) or 0)
        dot = f'<circle cx="{x(intensity):.1f}" cy="{y(speed):.1f}" r="{radius:.1f}"/>'
        parts.append(_link(place, kernel, f"{kernel.name}: {speed:.1f} GFLOP/s", dot))
    return svg("Roofline", HEIGHT, parts)
