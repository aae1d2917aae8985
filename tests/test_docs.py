"""A page's Python examples run, top to bottom, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def program_of(page: Path) -> str:
    """The `python` blocks, each at its own line number, so that a traceback points at the page."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n")) + block[2]
    return program


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.parent != ROOT))
        for page in PAGES
        if program_of(page)
    ],
)
def test_the_examples_run(page, tmp_path):
    (script := tmp_path / f"example_{page.stem}.py").write_text(program_of(page), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text(encoding="utf-8")))
    paths = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [path for path in paths if not (page.parent / path).exists()] == []
