"""ResNet."""

from ranvier import nn
from ranvier.core import dtypes
from ranvier.core.spec import Spec
from ranvier.nn.activations import ActivationLike
from ranvier.pretrained.architectures import blocks
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.network import (
    Architecture,
    Network,
    Stored,
    Task,
    Vision,
    convolution,
    labels_of,
    linear,
)

_BLOCK = "resnet.encoder.stages.{}.layers.{}"
_NAMES: dict[str, Stored | str] = {
    "stem/conv": convolution("resnet.embedder.embedder.convolution"),
    "stem/norm": "resnet.embedder.embedder.normalization",
    "stages/{}/{}/branch/{}/conv": convolution(_BLOCK + ".layer.{}.convolution"),
    "stages/{}/{}/branch/{}/norm": _BLOCK + ".layer.{}.normalization",
    "stages/{}/{}/shortcut/conv": convolution(_BLOCK + ".shortcut.convolution"),
    "stages/{}/{}/shortcut/norm": _BLOCK + ".shortcut.normalization",
    "head/output": linear("classifier.1"),
}


def _conv(
    name: str, width: int, size: int, stride: int, function: ActivationLike = None
) -> nn.Layer:
    conv = nn.Conv(width, size, strides=stride, padding=size // 2, use_bias=False, name="conv")
    rest = [] if function is None else [nn.Activation(function, name="activation")]
    return nn.Block([conv, nn.BatchNorm(name="norm"), *rest], name=name)


def _block(config: Config, index: int, before: int, width: int, stride: int) -> nn.Layer:
    function = blocks.activation(config, "hidden_act", "relu")
    if config.choice("layer_type", "bottleneck", {"basic": False, "bottleneck": True}):
        is_early = config.flag("downsample_in_bottleneck")
        # In transformers, `hidden_act` does not reach the activations inside a branch.
        branch = [
            _conv("0", width // 4, 1, stride if is_early else 1, "relu"),
            _conv("1", width // 4, 3, 1 if is_early else stride, "relu"),
            _conv("2", width, 1, 1),
        ]
    else:
        branch = [_conv("0", width, 3, stride, "relu"), _conv("1", width, 3, 1)]
    shortcut = None if (before, stride) == (width, 1) else _conv("shortcut", width, 1, stride)
    joined = nn.Residual(nn.Block(branch, name="branch"), shortcut=shortcut)
    return nn.Block([joined, nn.Activation(function, name="activation")], name=str(index))


def _build(config: Config, task: Task) -> Network:
    channels, before = config.size("num_channels", 3), config.size("embedding_size", 64)
    widths = config.sizes("hidden_sizes", [256, 512, 1024, 2048])
    depths = config.sizes("depths", [3, 4, 6, 3])
    if len(depths) != len(widths):
        raise config.malformed("depths", f"a list as long as the {len(widths)} hidden_sizes")
    stem = _conv("stem", before, 7, 2, blocks.activation(config, "hidden_act", "relu"))
    stages = []
    for number, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        stride = 2 if number or config.flag("downsample_in_first_stage") else 1
        rest = [_block(config, index, width, width, 1) for index in range(1, depth)]
        stages.append(nn.Block([_block(config, 0, before, width, stride), *rest], name=str(number)))
        before = width

    model = (
        nn.Input("pixels", (None, None, None, channels))
        >> stem
        >> nn.MaxPool(3, strides=2, padding=1)
        >> nn.Block(stages, name="stages")
    )
    pool = nn.GlobalAvgPool(name="pool")
    if task == "classify":
        output = blocks.head_dense(config)(len(labels_of(config)), name="output")
        model = model >> pool >> nn.Block([output], name="head")
    return Network(
        model,
        Spec((1, 32, 32, channels), dtypes.float32),
        _NAMES,
        "resnet.",
        spare=("*.num_batches_tracked",),
        hidden="stages",
        vision=Vision("ConvNext", pool),
    )


RESNET = Architecture(
    _build, {"ResNetModel": "features", "ResNetForImageClassification": "classify"}
)
