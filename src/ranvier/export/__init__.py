"""Models in forms that run without Ranvier."""

from ranvier.core import exports
from ranvier.export.onnx_file import to_onnx as to_onnx

exports.publish(globals())
