"""A plan in an explanation: each site's form, and a plot of speed against error."""

import math
from html import escape

from loopwright.plan import NORM, Plan, Point
from loopwright.tools.explain.plots import HEIGHT, WIDTH, log_axis, svg, svg_line, svg_text

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, WIDTH - 22, 16, HEIGHT - 40
_DECADES = 3  # below the tolerance; smaller errors are drawn at the left edge


def site_table(plan: Plan) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """Headers, where ">" marks a column of numbers, and a row for each site."""
    rows: list[tuple[str, ...]] = [
        (
            site.name,
            site.kind,
            "x".join(map(str, site.weights)) or "-",
            site.form,
            "-" if site.speedup is None else f"{site.speedup:.2f}x",
            "-" if site.error is None else f"{site.error:.1e}",
        )
        for site in plan.sites
    ]
    return ("site", "kind", "weights", "form", ">speedup", ">error alone"), rows


def plan_section(plan: Plan) -> str:
    headers, rows = site_table(plan)

    def line(tag: str, cells: tuple[str, ...]) -> str:
        kinds = (' class="number"' * header.startswith(">") for header in headers)
        pairs = zip(kinds, map(escape, cells), strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{cell}</{tag}>' for kind, cell in pairs)}</tr>"

    head = line("th", tuple(header.removeprefix(">") for header in headers))
    return f"""<h2>Plan</h2>
<p>{escape(plan.summary())}</p>
<figure class="card" style="max-width: 640px"><h2>Speed against error</h2>{error_plot(plan)}
<figcaption>Each dot is a mixture of forms that the planner ran, with its speed-up estimated from
the times of its sites. The plan's own was timed whole.</figcaption></figure>
<div class="card scroll"><table>{head}{"".join(line("td", row) for row in rows)}</table></div>"""


def error_plot(plan: Plan) -> str:
    points = [*plan.points, Point(plan.error, plan.speedup, "the plan")]
    tolerance = max(plan.tolerance, 1e-30)
    floor = 10.0 ** (math.floor(math.log10(tolerance)) - _DECADES)
    x, powers = log_axis([floor, tolerance, *(max(p.error, floor) for p in points)], _LEFT, _RIGHT)
    step = math.ceil(max(1.0, *(point.speedup for point in points)) * 1.1 / 6 * 4) / 4

    def y(speedup: float) -> float:
        return _BOTTOM - speedup / (6 * step) * (_BOTTOM - _TOP)

    measure = "relative error" if plan.metric == NORM else plan.metric
    parts = [svg_text((_LEFT + _RIGHT) / 2, HEIGHT - 4, measure, "middle")]
    for power in powers[:: math.ceil(len(powers) / 9)]:
        parts.append(svg_line("grid", (x(10.0**power), _TOP), (x(10.0**power), _BOTTOM)))
        parts.append(svg_text(x(10.0**power), _BOTTOM + 16, f"1e{power}", "middle"))
    for tick in (step * place for place in range(7)):
        parts.append(svg_line("grid", (_LEFT, y(tick)), (_RIGHT, y(tick))))
        parts.append(svg_text(_LEFT - 6, y(tick) + 4, f"{tick:g}x", "end"))
    parts.append(svg_line("roof memory", (x(tolerance), _TOP), (x(tolerance), _BOTTOM)))
    parts.append(svg_text(x(tolerance) + 5, _BOTTOM - 6, "tolerance"))
    for point in points:
        at = x(max(point.error, floor)), y(point.speedup)
        is_plan = point is points[-1]
        kind, radius = (
            ("tuned", 7) if is_plan else ("borrowed", 5) if point.name else ("routine", 3)
        )
        tip = f"<title>{point.speedup:.2f}x at {point.error:.1e}</title>"
        dot = (
            f'<circle class="{kind}" cx="{at[0]:.1f}" cy="{at[1]:.1f}" r="{radius}">{tip}</circle>'
        )
        parts += [dot, svg_text(at[0], at[1] + (-12 if is_plan else 18), point.name, "middle")]
    return svg("Speed against error", HEIGHT, parts)
