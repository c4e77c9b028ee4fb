"""A causal model a step at a time."""

from ranvier.nn.decoder.state import DecoderState as DecoderState
from ranvier.nn.decoder.steps import Decoder as Decoder
