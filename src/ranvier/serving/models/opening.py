"""From what a user names to a model that is ready to be served."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ranvier import nn, pretrained
from ranvier.core.arguments import whole_number
from ranvier.core.errors import ArgumentError, DTypeError, MissingFileError
from ranvier.serving.models.images import Images
from ranvier.serving.models.language import Language
from ranvier.serving.models.served import Served
from ranvier.serving.models.signature import Shapes
from ranvier.serving.models.tensors import Tensors
from ranvier.serving.models.texts import Texts
from ranvier.storage.errors import StrPath, quoted

Loaded: TypeAlias = pretrained.Pretrained | tuple[nn.Model, nn.Weights]


class Offer(NamedTuple):
    """The one model of a server, and the names that it answers to. The first is shown."""

    names: tuple[str, ...]
    model: Served | Language


def offer(
    model: StrPath | Loaded,
    name: str | None,
    quantize: str | None,
    context: int | None,
    shapes: Shapes | None,
) -> Offer:
    """Load `model` if need be, and compile its shapes."""
    if name is not None and not (isinstance(name, str) and name.strip("/")):
        raise ArgumentError(f"The name must be a string such as 'encoder', not {name!r}.")
    context = None if context is None else whole_number("context", context, least=2)
    loaded = _loaded(model) if isinstance(model, str | os.PathLike) else model
    match loaded:
        case (nn.Model() as graph, nn.Weights() as weights):
            if quantize is not None:
                graph, weights = nn.quantize(graph, weights, quantize)
            served: Served | Language = Tensors(graph, weights, context, shapes or {})
            origin = os.fspath(model) if isinstance(model, str | os.PathLike) else "model"
        case pretrained.Pretrained():
            if shapes:
                raise ArgumentError("A pretrained model knows its shapes. Leave them out.")
            loaded = loaded if quantize is None else loaded.quantize(quantize)
            served, origin = _served(loaded, context), loaded.source.files.origin
        case _:
            raise DTypeError(
                "A server takes a name on the Hub, a folder, a file, a Pretrained or a pair "
                f"(model, weights), not a {type(model).__name__}."
            )
    return Offer((name,) if name else _names(origin), served)


def _loaded(where: StrPath) -> Loaded:
    path = Path(where).expanduser()
    if not path.is_dir() and path.suffix.lower() == ".onnx":
        return pretrained.from_onnx(path)
    if path.is_file():
        return nn.load(path)
    if not path.exists() and path.suffix.lower() == ".safetensors":
        raise MissingFileError(f"There is no file {quoted(where)}.")
    return pretrained.load(where)


def _served(loaded: pretrained.Pretrained, context: int | None) -> Served | Language:
    if loaded.source.network.vision is not None:
        return Images(loaded)
    return (Language if loaded.source.task == "generate" else Texts)(loaded, context)


def _names(origin: str) -> tuple[str, ...]:
    """A name on the Hub is shown whole, but a path shows clients nothing of the machine."""
    path = Path(origin).expanduser()
    if not path.exists():
        return origin, path.name
    return path.stem if path.is_file() else Path(os.path.abspath(path)).name, origin
