"""Make 8-bit models from the float32 ones, with onnxruntime's quantisers.

    python benchmarks/quantize_models.py --models models [NAME ...]

An image model's NAME_int8 is `quantize_static`'s default, the QDQ form. NAME_uint8 is the QOperator
form with uint8 activations and a scale for each channel. Both are calibrated on random images.
minilm_int8 is `quantize_dynamic`'s default.
"""

import tempfile
from pathlib import Path

from onnxruntime import quantization
from report import choose, parser_for
from zoo import QUANTIZED, image, locate

STATIC_FORMS = {
    "int8": {},
    "uint8": {
        "quant_format": quantization.QuantFormat.QOperator,
        "activation_type": quantization.QuantType.QUInt8,
        "per_channel": True,
    },
}


class RandomImages(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._batches = iter([image(4)])

    def get_next(self):
        return next(self._batches, None)


def quantize(source: Path, file: Path) -> None:
    network, form = file.stem.rsplit("_", 1)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        # The quantisers write beside their input, and a run that is cut short leaves no model.
        copy, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        copy.write_bytes(source.read_bytes())
        if network == "minilm":
            quantization.quantize_dynamic(copy, result)
        else:
            quantization.quantize_static(copy, result, RandomImages(), **STATIC_FORMS[form])
        result.replace(file)


def main() -> None:
    parser = parser_for(__doc__, saves=False)
    parser.add_argument("names", nargs="*", help=f"prefixes of: {', '.join(QUANTIZED)}")
    parser.add_argument("--models", type=Path, default=Path("models"), help="the folder to fill")
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)
    for name in choose(parser, args.names, list(QUANTIZED)):
        if (source := locate(name.rsplit("_", 1)[0], args.models)) is None:
            parser.error(f"{name} needs its float32 model in {args.models}; see export_models.py")
        quantize(source, file := args.models / f"{name}.onnx")
        print(file)


if __name__ == "__main__":
    main()
