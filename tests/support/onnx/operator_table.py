"""The docs' operator table: `python -m tests.support.onnx.operator_table > docs/operators.md`."""

from __future__ import annotations

import itertools

from onnx import defs

from loopwright.frontend.onnx.converters import find_converter
from loopwright.frontend.onnx.coverage import is_supported
from loopwright.frontend.onnx.extensions import SIGNATURES
from loopwright.frontend.onnx.schemas import ML, NEWEST_ML_OPSET, NEWEST_OPSET, OLDEST_OPSET

_INTRODUCTION = """\
# ONNX operators

This page is generated from the importer's registry, by
`python -m tests.support.onnx.operator_table > docs/operators.md`.

A *direct* operator has a converter. An *expanded* one is replaced by the function that the standard
defines it with, and then fused like any other part of a model. A form of an operator that cannot be
imported, such as a training mode, is refused by name. [Importing ONNX models](onnx.md) has the
element types and the other limits.
"""
_EXTENSIONS = """\
Its optimiser, quantisers and model builder write these, or old exporters did. One that has a name
of the standard, and no domain, is accepted in the opsets before the standard had it.
"""
_DOMAINS = ("", ML, "ai.onnx.preview")


def _spans(versions: list[int]) -> str:
    runs = itertools.groupby(enumerate(versions), lambda pair: pair[1] - pair[0])
    groups = [[version for _, version in run] for _, run in runs]
    return ", ".join(f"{g[0]}-{g[-1]}" if len(g) > 1 else f"{g[0]}" for g in groups)


def _extensions() -> str:
    names = (f"- {domain}{'.' * bool(domain)}{name}" for domain, name in sorted(SIGNATURES))
    return "\n".join([_EXTENSIONS, *names])


def render() -> str:
    rows, missing = [], []
    standard = {(s.domain, s.name) for s in defs.get_all_schemas() if s.domain in _DOMAINS}
    for domain, name in sorted(standard):
        others = range(1, NEWEST_ML_OPSET + 1) if domain == ML else [1]
        opsets = others if domain else range(OLDEST_OPSET, NEWEST_OPSET + 1)
        defined = [opset for opset in opsets if defs.has(name, opset, domain)]
        title = f"{domain}.{name}".lstrip(".")
        if supported := [opset for opset in defined if is_supported(domain, name, opset)]:
            how = "direct" if find_converter(domain, name) else "expanded"
            rows.append(f"| {title} | {_spans(supported)} | {how} |")
        elif defined:
            missing.append(title)
    table = "\n".join(["| Operator | Opsets | Import |", "|---|---|---|", *rows])
    rest = f"{', '.join(missing)}, and the domain `ai.onnx.preview.training`."
    sections = {"Supported": table, "Not supported": rest, "From onnxruntime": _extensions()}
    return _INTRODUCTION + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())


if __name__ == "__main__":
    print(render(), end="")
