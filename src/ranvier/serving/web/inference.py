"""The Open Inference Protocol, in JSON."""

from __future__ import annotations

import itertools
import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ranvier.core import lazy
from ranvier.core.columns import listed
from ranvier.serving import limits
from ranvier.serving.models.language import Language
from ranvier.serving.models.ports import TEXT, Arrays, Port
from ranvier.serving.web.endpoint import Site
from ranvier.serving.web.exchange import Exchange
from ranvier.serving.web.refusals import Refusal
from ranvier.serving.web.schema import Schema

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": TEXT,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# What JSON may hold for each kind of dtype. A null is a gap in a column.
_ELEMENTS: dict[str, set[type]] = {
    "b": {bool},
    "u": {int},
    "i": {int},
    "f": {int, float, type(None)},
    "O": {str, type(None)},
}


class _Parameters(Schema):
    """The protocol defines none. These are what Triton's client sends to ask for JSON."""

    neutral = {"binary_data": [False], "binary_data_output": [False]}  # noqa: RUF012


class _Output(Schema):
    name: str
    parameters: _Parameters | None = None


class _Input(Schema):
    name: str
    shape: list[Annotated[int, Field(ge=0, le=limits.BYTES)]] = Field(max_length=limits.AXES)
    datatype: str
    data: Any
    parameters: _Parameters | None = None


class _Body(Schema):
    id: str | None = Field(None, max_length=256)
    inputs: list[_Input] = Field(min_length=1, max_length=limits.INPUTS, fail_fast=True)
    outputs: list[_Output] = Field([], max_length=limits.INPUTS, fail_fast=True)
    parameters: _Parameters | None = None


class _Request(NamedTuple):
    id: str | None
    inputs: Arrays
    outputs: list[str]


async def server_metadata(site: Site, exchange: Exchange) -> None:
    version = lazy.load("ranvier").__version__  # The top package is above this one.
    await exchange.json({"name": "ranvier", "version": version, "extensions": []})


async def health(site: Site, exchange: Exchange) -> None:
    """An application is made only once its model has been compiled."""
    await exchange.json({"live": True, "ready": True})


async def model_ready(site: Site, exchange: Exchange) -> None:
    site.require_name(exchange.scope["path_params"]["name"])
    await exchange.json({"name": site.name, "ready": True})


async def model_metadata(site: Site, exchange: Exchange) -> None:
    site.require_name(exchange.scope["path_params"]["name"])
    sides = {"inputs": site.offer.model.inputs, "outputs": site.offer.model.outputs}
    ports = {side: [_described(*each) for each in own.items()] for side, own in sides.items()}
    await exchange.json({"name": site.name, "platform": "ranvier", **ports})


async def infer(site: Site, exchange: Exchange) -> None:
    site.require_name(exchange.scope["path_params"]["name"])
    if isinstance(model := site.offer.model, Language):
        raise Refusal(400, "This model writes text. Use /v1/chat/completions or /v1/completions.")
    request = await site.read(exchange, _parsed)
    async with exchange.while_wanted():
        outputs = await model.infer(request.inputs)
    if unknown := [name for name in request.outputs if name not in outputs]:
        raise Refusal(400, f"The model has the outputs {listed(outputs)}, not {listed(unknown)}.")
    chosen = {name: outputs[name] for name in request.outputs or outputs}
    tensors = [
        _described(name, Port(y.dtype, y.shape)) | {"data": y.ravel()} for name, y in chosen.items()
    ]
    own = {} if request.id is None else {"id": request.id}
    size = sum(y.size for y in chosen.values())
    await exchange.json({"model_name": site.name, **own, "outputs": tensors}, size)


def _described(name: str, port: Port) -> dict[str, Any]:
    if port.dtype.kind == "c":
        raise Refusal(400, f"{name!r} is complex, and the protocol has no such datatype.")
    # The protocol has no bfloat16, of which every value is a float32.
    return {"name": name, "datatype": _NAMES.get(port.dtype, "FP32"), "shape": port.shape}


def _parsed(body: bytes) -> _Request:
    request = _Body.parse(body)
    inputs = {each.name: _array(each) for each in request.inputs}
    if len(inputs) < len(request.inputs):
        raise Refusal(400, "Two inputs have the same name.")
    return _Request(request.id, inputs, [each.name for each in request.outputs])


def _array(given: _Input) -> NDArray[Any]:
    which = f"The input {given.name!r:.80}"
    if (dtype := _DTYPES.get(given.datatype)) is None:
        raise Refusal(400, f"{which} must have one of the datatypes {', '.join(_DTYPES)}.")
    if (elements := _flat(given.data, given.shape)) is None or not elements:
        raise Refusal(
            400,
            f"{which} has the shape {given.shape}, so its data must be a list of "
            f"{math.prod(given.shape)} elements, flat or nested in that shape, and not empty.",
        )
    unfit = Refusal(400, f"{which} has an element that is no {given.datatype}.")
    if not set(map(type, elements)) <= _ELEMENTS[dtype.kind]:
        raise unfit
    try:
        with np.errstate(over="raise"):
            return np.array(elements, dtype).reshape(given.shape)
    except (OverflowError, FloatingPointError):
        raise unfit from None


def _flat(data: Any, shape: list[int]) -> list[Any] | None:
    """The elements of data that is flat or nested in this shape, or else None."""
    if type(data) is not list:
        return None
    if data and type(data[0]) is list:
        data = [data]
        for size in shape:
            if any(type(each) is not list or len(each) != size for each in data):
                return None
            data = list(itertools.chain.from_iterable(data))
    return data if len(data) == math.prod(shape) else None
