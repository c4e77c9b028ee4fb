"""Neural networks: models, layers, weights, losses and metrics."""

from ranvier.core import exports
from ranvier.nn import activations as activations
from ranvier.nn import functional as functional
from ranvier.nn import initializers as initializers
from ranvier.nn import losses as losses
from ranvier.nn import metrics as metrics
from ranvier.nn import model, names, nodes
from ranvier.nn.adapters import lora as lora
from ranvier.nn.adapters import merge_lora as merge_lora
from ranvier.nn.decoder import Decoder as Decoder
from ranvier.nn.decoder import DecoderState as DecoderState
from ranvier.nn.graph import plan
from ranvier.nn.layer import Block as Block
from ranvier.nn.layer import Layer as Layer
from ranvier.nn.layers import *
from ranvier.nn.metrics import Metric as Metric
from ranvier.nn.model import Constant as Constant
from ranvier.nn.model import Input as Input
from ranvier.nn.model import Model as Model
from ranvier.nn.model import outputs as outputs
from ranvier.nn.porting.pytorch import from_pytorch as from_pytorch
from ranvier.nn.porting.pytorch import rename_paths as rename_paths
from ranvier.nn.quantization import quantize as quantize
from ranvier.nn.saving import load as load
from ranvier.nn.saving import save as save
from ranvier.nn.scope import Scope as Scope
from ranvier.nn.weights import Weights as Weights

exports.publish(
    globals(),
    modules=["activations", "functional", "initializers", "losses", "metrics"],
    pickled=[
        Layer,
        model.from_plan,
        names.Names,
        nodes.Adapter,
        nodes.Hook,
        plan.Plan,
        plan.PlanStep,
    ],
)

# Not public, but the pickles of weights name it.
from ranvier.nn.names import NO_NAMES as NO_NAMES
