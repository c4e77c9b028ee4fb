"""ONNX's operators, a family to a file. Importing one declares its rules."""

from ranvier.pretrained.onnx.operators import activations as activations
from ranvier.pretrained.onnx.operators import attention as attention
from ranvier.pretrained.onnx.operators import control as control
from ranvier.pretrained.onnx.operators import elementwise as elementwise
from ranvier.pretrained.onnx.operators import indexing as indexing
from ranvier.pretrained.onnx.operators import normalization as normalization
from ranvier.pretrained.onnx.operators import products as products
from ranvier.pretrained.onnx.operators import quantization as quantization
from ranvier.pretrained.onnx.operators import recurrent as recurrent
from ranvier.pretrained.onnx.operators import reductions as reductions
from ranvier.pretrained.onnx.operators import resizing as resizing
from ranvier.pretrained.onnx.operators import sampling as sampling
from ranvier.pretrained.onnx.operators import shapes as shapes
from ranvier.pretrained.onnx.operators import windows as windows
