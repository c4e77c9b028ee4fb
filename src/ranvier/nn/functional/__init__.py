"""The mathematics of the layers, as functions of tensors. Channels come last."""

from ranvier.core import exports
from ranvier.nn.functional.attention import attention as attention
from ranvier.nn.functional.convolution import conv as conv
from ranvier.nn.functional.convolution import conv_transpose as conv_transpose
from ranvier.nn.functional.convolution import depthwise_conv as depthwise_conv
from ranvier.nn.functional.dropout import alpha_dropout as alpha_dropout
from ranvier.nn.functional.dropout import dropout as dropout
from ranvier.nn.functional.linear import bilinear as bilinear
from ranvier.nn.functional.linear import dense as dense
from ranvier.nn.functional.linear import embedding as embedding
from ranvier.nn.functional.normalization import batch_norm as batch_norm
from ranvier.nn.functional.normalization import batch_statistics as batch_statistics
from ranvier.nn.functional.normalization import group_norm as group_norm
from ranvier.nn.functional.normalization import layer_norm as layer_norm
from ranvier.nn.functional.normalization import rms_norm as rms_norm
from ranvier.nn.functional.pooling import adaptive_avg_pool as adaptive_avg_pool
from ranvier.nn.functional.pooling import adaptive_lp_pool as adaptive_lp_pool
from ranvier.nn.functional.pooling import adaptive_max_pool as adaptive_max_pool
from ranvier.nn.functional.pooling import avg_pool as avg_pool
from ranvier.nn.functional.pooling import blur_pool as blur_pool
from ranvier.nn.functional.pooling import global_avg_pool as global_avg_pool
from ranvier.nn.functional.pooling import global_lp_pool as global_lp_pool
from ranvier.nn.functional.pooling import global_max_pool as global_max_pool
from ranvier.nn.functional.pooling import lp_pool as lp_pool
from ranvier.nn.functional.pooling import max_pool as max_pool
from ranvier.nn.functional.recurrent import conv_lstm as conv_lstm
from ranvier.nn.functional.recurrent import conv_lstm_cell as conv_lstm_cell
from ranvier.nn.functional.recurrent import gru as gru
from ranvier.nn.functional.recurrent import gru_cell as gru_cell
from ranvier.nn.functional.recurrent import lstm as lstm
from ranvier.nn.functional.recurrent import lstm_cell as lstm_cell
from ranvier.nn.functional.resizing import resize as resize
from ranvier.nn.functional.rotary import rotary as rotary

exports.publish(globals())
