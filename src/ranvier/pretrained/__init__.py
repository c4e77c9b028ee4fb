"""Models that others have trained, from the Hugging Face Hub or from a folder."""

from ranvier.core import exports
from ranvier.pretrained import embedding, imaging, preprocessing
from ranvier.pretrained.loaded import Pretrained as Pretrained
from ranvier.pretrained.loading import load as load
from ranvier.pretrained.onnx import layer
from ranvier.pretrained.onnx.loading import from_onnx as from_onnx

exports.publish(
    globals(),
    pickled=[
        layer.OnnxGraph,
        embedding._Pool,
        embedding._Project,
        embedding._UnitLength,
        imaging.PreprocessedFolder,
        preprocessing.Preprocessor,
    ],
)
