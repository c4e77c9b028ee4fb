"""Models in forms that run without Ranvier."""

from ranvier.export.onnx_file import to_onnx

__all__ = ["to_onnx"]
