"""From a program for any sizes to an ONNX model. Only this half imports `onnx`."""
