"""One function for each ONNX operator. The registry imports every module in this folder."""
