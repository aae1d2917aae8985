"""Other people's libraries run unchanged on the stand-in, and give onnxruntime's results."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.slow

RAPIDOCR = """
from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

image = Image.new("RGB", (420, 160), "white")
for top, line in ((20, "Nothing to rewrite"), (90, "Total 1234.50")):
    ImageDraw.Draw(image).text((20, top), line, "black", ImageFont.load_default(32))
found = RapidOCR()(np.asarray(image))
assert found.txts == ("Nothing to rewrite", "Total 1234.50"), found.txts
results = [found.boxes, found.scores]
"""

SILERO_VAD = """
import torch
from silero_vad import load_silero_vad

t = torch.arange(16000) / 16000
voice = torch.sin(880 * t * (1 + 0.2 * torch.sin(9 * t))) ** 7 * torch.sin(3 * t) ** 2
model = load_silero_vad(onnx=True)
results = [model.audio_forward(voice, 16000), model.audio_forward(voice.repeat(2, 1), 8000)]
"""

STRICT = """
import sys, warnings
if stand_in := sys.modules.get("loopwright.onnxruntime"):
    warnings.simplefilter("error", stand_in.FallbackWarning)
"""


@pytest.mark.parametrize("program", [RAPIDOCR, SILERO_VAD], ids=["RapidOCR", "silero-vad"])
def test_it_agrees_with_no_fallback(program, tmp_path):
    ending = (
        "np.savez(sys.argv[1], *results)\n"
        "assert not stand_in or 'loopwright.api.compiling' in sys.modules\n"
    )
    (tmp_path / "program.py").write_text(f"import numpy as np{STRICT}{program}{ending}")
    for name, prefix in {"theirs": [], "ours": ["-m", "loopwright.onnxruntime"]}.items():
        subprocess.run([sys.executable, *prefix, "program.py", name], cwd=tmp_path, check=True)
    with np.load(tmp_path / "ours.npz") as ours, np.load(tmp_path / "theirs.npz") as theirs:
        for name in theirs:
            assert_allclose(ours[name], theirs[name], atol=1e-4)
