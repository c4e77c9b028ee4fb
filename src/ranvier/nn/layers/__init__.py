"""The built-in layers, one family to a file. `ranvier.nn` exports them."""

from ranvier.core import exports
from ranvier.nn.layers.attention import MultiHeadAttention as MultiHeadAttention
from ranvier.nn.layers.convolution import Conv as Conv
from ranvier.nn.layers.convolution import ConvTranspose as ConvTranspose
from ranvier.nn.layers.convolution import DepthwiseConv as DepthwiseConv
from ranvier.nn.layers.convolution import SeparableConv as SeparableConv
from ranvier.nn.layers.dropout import AlphaDropout as AlphaDropout
from ranvier.nn.layers.dropout import Dropout as Dropout
from ranvier.nn.layers.dropout import FeatureAlphaDropout as FeatureAlphaDropout
from ranvier.nn.layers.dropout import SpatialDropout as SpatialDropout
from ranvier.nn.layers.embedding import ClassToken as ClassToken
from ranvier.nn.layers.embedding import Embedding as Embedding
from ranvier.nn.layers.embedding import PositionEmbedding as PositionEmbedding
from ranvier.nn.layers.embedding import TiedEmbedding as TiedEmbedding
from ranvier.nn.layers.functions import Activation as Activation
from ranvier.nn.layers.functions import Cond as Cond
from ranvier.nn.layers.functions import Lambda as Lambda
from ranvier.nn.layers.linear import Bias as Bias
from ranvier.nn.layers.linear import Bilinear as Bilinear
from ranvier.nn.layers.linear import Dense as Dense
from ranvier.nn.layers.merging import Add as Add
from ranvier.nn.layers.merging import Concatenate as Concatenate
from ranvier.nn.layers.merging import Gated as Gated
from ranvier.nn.layers.merging import Multiply as Multiply
from ranvier.nn.layers.merging import Residual as Residual
from ranvier.nn.layers.merging import Subtract as Subtract
from ranvier.nn.layers.normalization import BatchNorm as BatchNorm
from ranvier.nn.layers.normalization import GroupNorm as GroupNorm
from ranvier.nn.layers.normalization import InstanceNorm as InstanceNorm
from ranvier.nn.layers.normalization import LayerNorm as LayerNorm
from ranvier.nn.layers.normalization import RMSNorm as RMSNorm
from ranvier.nn.layers.pooling import AdaptiveAvgPool as AdaptiveAvgPool
from ranvier.nn.layers.pooling import AdaptiveLpPool as AdaptiveLpPool
from ranvier.nn.layers.pooling import AdaptiveMaxPool as AdaptiveMaxPool
from ranvier.nn.layers.pooling import AvgPool as AvgPool
from ranvier.nn.layers.pooling import BlurPool as BlurPool
from ranvier.nn.layers.pooling import GlobalAvgPool as GlobalAvgPool
from ranvier.nn.layers.pooling import GlobalLpPool as GlobalLpPool
from ranvier.nn.layers.pooling import GlobalMaxPool as GlobalMaxPool
from ranvier.nn.layers.pooling import LpPool as LpPool
from ranvier.nn.layers.pooling import MaxPool as MaxPool
from ranvier.nn.layers.preprocessing import Normalize as Normalize
from ranvier.nn.layers.recurrent import GRU as GRU
from ranvier.nn.layers.recurrent import LSTM as LSTM
from ranvier.nn.layers.recurrent import Bidirectional as Bidirectional
from ranvier.nn.layers.recurrent import ConvLSTM as ConvLSTM
from ranvier.nn.layers.shaping import FirstStep as FirstStep
from ranvier.nn.layers.shaping import Flatten as Flatten
from ranvier.nn.layers.shaping import Pad as Pad
from ranvier.nn.layers.shaping import Reshape as Reshape
from ranvier.nn.layers.shaping import Resize as Resize
from ranvier.nn.layers.shaping import Split as Split
from ranvier.nn.layers.shaping import Transpose as Transpose
from ranvier.nn.layers.shaping import Unmask as Unmask

exports.collect(globals())
