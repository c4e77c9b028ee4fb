"""ONNX files as models. Only `reading` imports `onnx`, so a saved model loads without it."""
