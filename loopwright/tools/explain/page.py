"""An explanation as one HTML page, which has no scripts and fetches nothing."""

import re
from collections.abc import Sequence
from html import escape
from importlib.resources import files

from loopwright.tools.explain.findings import findings
from loopwright.tools.explain.plans import plan_section
from loopwright.tools.explain.plots import roofline_plot, time_plot
from loopwright.tools.explain.report import LEVELS, Explanation, KernelReport
from loopwright.tools.units import duration, percent, sizes

_OPEN = ("dag", "rules", "schedule")


def render_page(explanation: Explanation) -> str:
    title = escape(explanation.title)
    style = files(__package__).joinpath("page.css").read_text()
    kernels = [_section(place, kernel) for place, kernel in enumerate(explanation.kernels)]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title} · Loopwright</title>
<style>{style}</style>
<main>
<h1>{title}</h1>
<p class="findings">{_opening(explanation)}</p>
<dl>{_facts(explanation)}</dl>
{_plots(explanation)}
{plan_section(explanation.plan) if explanation.plan else ""}
<h2>Kernels</h2>
<div class="card scroll kernels">{_table(*explanation.table())}</div>
{"".join(kernels)}
</main>
</html>
"""


def _opening(explanation: Explanation) -> str:
    text = escape(" ".join(findings(explanation)))
    return re.sub(r"`(loopwright [^`]*)`", r"<code>\1</code>", text)


def _facts(explanation: Explanation) -> str:
    tuned = [explanation.share(k) or 0 for k in explanation.kernels if k.source == "tuned"]
    timed = explanation.seconds is not None
    facts = {
        "One run": duration(explanation.seconds) if timed else "not timed here",
        "Time in tuned kernels": percent(sum(tuned)) if timed else "",
        "Target": explanation.target.name,
        "Threads": str(explanation.threads),
        "Sizes": sizes(explanation.dims),
    }
    return "".join(f"<div><dt>{k}</dt><dd>{escape(v)}</dd></div>" for k, v in facts.items() if v)


def _plots(explanation: Explanation) -> str:
    if explanation.roofline is None or not explanation.kernels:
        return ""
    sources = dict.fromkeys(kernel.source for kernel in explanation.kernels)
    legend = " ".join(map(_badge, sources))
    return f"""<div class="plots">
<figure class="card"><h2>Where the time goes</h2>{time_plot(explanation)}
<figcaption>{legend} The solid part is the time at the roofline.</figcaption></figure>
<figure class="card"><h2>Roofline</h2>{roofline_plot(explanation)}
<figcaption>Larger dots take more time. Operations are those of the plain computation, so Winograd
and integer kernels can pass the float32 peak.</figcaption></figure>
</div>"""


def _badge(source: str) -> str:
    return f'<span class="badge {source}">{source}</span>'


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = (' class="number"' * header.startswith(">") for header in headers)
        pairs = zip(kinds, cells, strict=True)
        return f"<tr>{''.join(f'<{tag}{kind}>{cell}</{tag}>' for kind, cell in pairs)}</tr>"

    lines = [line("th", [header.removeprefix(">") for header in headers])]
    for place, row in enumerate(rows):
        name, key, source, *others = map(escape, row)
        link = f'<a href="#kernel-{place}">{name}</a>'
        lines.append(line("td", [link, f"<code>{key}</code>", _badge(source), *others]))
    return f"<table>{''.join(lines)}</table>"


def _section(place: int, kernel: KernelReport) -> str:
    parts = ["<p>It is written in the loop IR, and has no schedule to tune.</p>"]
    if kernel.code is not None:
        parts = [
            f"<details{' open' * (level in _OPEN)}><summary>{heading}</summary>"
            f"<pre>{escape(kernel.code.text(level))}</pre></details>"
            for level, heading in LEVELS.items()
        ]
    return (
        f'<section class="card" id="kernel-{place}"><h3>{escape(kernel.name)} '
        f"{_badge(kernel.source)} <code>{kernel.workload_key or ''}</code></h3>"
        f"{''.join(parts)}</section>\n"
    )
