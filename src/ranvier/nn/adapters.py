"""Low-rank adapters: fine-tuning a few small tensors beside a frozen model."""

import dataclasses
from collections.abc import Sequence

from ranvier import ops, transforms
from ranvier.core.arguments import finite, whole_number
from ranvier.core.dtypes import DType, at_least_float32
from ranvier.core.errors import ArgumentError
from ranvier.core.tensor import Tensor
from ranvier.nn.functional.quantized import Quantized
from ranvier.nn.graph.execution import Need
from ranvier.nn.graph.initialization import initial_weights
from ranvier.nn.graph.plan import Plan
from ranvier.nn.layers.linear import Dense, adapter_tensors
from ranvier.nn.model import Model, from_plan, require_model_and_weights
from ranvier.nn.nodes import Adapter
from ranvier.nn.paths import abridge, ancestors, by_path, chosen_layers, nest
from ranvier.nn.weights import SCALE, Faults, Weights, is_quantized, with_scales


def lora(
    model: Model,
    weights: Weights,
    rank: int = 8,
    layers: str | Sequence[str] = ("*/query", "*/value"),
    *,
    alpha: float | None = None,
    seed: int | Tensor = 0,
) -> tuple[Model, Weights]:
    """The model with low-rank adapters, and its weights with all but the adapters frozen.

    `layers` are patterns, as for `Weights.freeze`, that choose among the dense layers, which
    include attention's projections. Each then adds `x @ lora_a @ lora_b * (alpha / rank)` before
    its activation. `alpha` is `rank` by default. `lora_a` is drawn from `seed` and `lora_b` is
    zero, so the outputs start as they were. To train a new head too, `unfreeze` it afterwards.

    >>> model = nn.Input("x") >> nn.MultiHeadAttention(2) >> nn.Dense(3, name="head")
    >>> tuned, weights = nn.lora(model, model.init(np.zeros((1, 5, 8))), rank=2)
    >>> weights.unfreeze("head")
    Weights(379 parameters, 288 frozen, 0 buffered, float32)
    """
    require_model_and_weights("nn.lora", model, weights)
    rank = whole_number("rank", rank, least=1)
    scale = 1.0 if alpha is None else finite("alpha", alpha) / rank
    if not scale > 0:
        raise ArgumentError(f"alpha must be positive, or the adapters learn nothing, not {alpha}.")
    shapes = _dense_shapes(model, weights)
    chosen = chosen_layers(list(shapes), layers, "dense layer")
    if again := [each.path for each in model.plan.adapters if each.path in chosen]:
        raise ArgumentError(
            f"These layers have adapters already: {abridge(again)}. Choose others, or fold those "
            "in first with nn.merge_lora."
        )
    needs = {
        f"{path}/{name}": Need(shape, init)
        for path in chosen
        for name, shape, init in adapter_tensors(*shapes[path], rank)
    }
    fresh = initial_weights(Plan(()), {"params": needs, "buffers": {}}, seed, weights.dtype)
    adapters = (*model.plan.adapters, *(Adapter(path, rank, scale) for path in chosen))
    params = by_path(weights.params) | by_path(fresh.params)
    trained = {f"{each.path}/{name}" for each in adapters for name in ("lora_a", "lora_b")}
    frozen = sorted({*params, *by_path(weights.buffers)} - trained)
    adapted = dataclasses.replace(weights, params=nest(params), frozen=tuple(frozen))
    return _with_adapters(model, adapters), adapted


def merge_lora(model: Model, weights: Weights) -> tuple[Model, Weights]:
    """The model without its adapters, and weights with their products added to the kernels.

    The outputs are the same but for rounding, at the cost of the model before `lora`. A merged
    kernel has the weights' `dtype`, even if it was quantized or stored in a narrower one. Nothing
    is frozen but the kernels that are still quantized.

    >>> model = nn.Input("x") >> nn.MultiHeadAttention(2)
    >>> tuned, weights = nn.lora(model, model.init(np.zeros((1, 5, 8))))
    >>> nn.merge_lora(tuned, weights)[0] == model
    True
    """
    require_model_and_weights("nn.merge_lora", model, weights)
    if not model.plan.adapters:
        raise ArgumentError("This model has no adapters. Give the model that nn.lora returned.")
    params, shapes, faults = by_path(weights.params), _dense_shapes(model, weights), Faults()
    # A layer that has been replaced by another kind no longer uses its adapter.
    adapters = [each for each in model.plan.adapters if each.path in shapes]
    for path, rank, _ in adapters:
        for name, shape, _ in adapter_tensors(*shapes[path], rank):
            if (found := params.get(f"{path}/{name}")) is None:
                faults.missing[f"params/{path}/{name}"] = shape
            elif found.shape != shape:
                faults.misshapen[f"params/{path}/{name}"] = (found.shape, shape, "")
    if faults or not adapters:
        raise faults.error("These are not the weights of this model's adapters.")
    # Compiled, so that the bits do not depend on the machine.
    merge = transforms.jit(lambda *tensors: _merged(weights.dtype, *tensors))
    for path, _, scale in adapters:
        down, up = params.pop(f"{path}/lora_a"), params.pop(f"{path}/lora_b")
        kernel = params[name := f"{path}/kernel"]
        if is_quantized(params, name):
            kernel = Quantized(
                kernel, params.pop(name + SCALE), at_least_float32(weights.dtype)
            ).restored()
        params[name] = merge(kernel, down, up, scale)
    fixed = with_scales(path for path in params if is_quantized(params, path))
    merged = dataclasses.replace(weights, params=nest(params), frozen=fixed)
    return _with_adapters(model, ()), merged


def _with_adapters(model: Model, adapters: tuple[Adapter, ...]) -> Model:
    """The layers that change are copies, or a graph of both models would adapt them in both."""
    changed = {each.path for each in {*adapters} ^ {*model.plan.adapters}}
    owners = changed.union(*map(ancestors, changed))
    return from_plan(model.plan._replace(adapters=adapters)).map_layers(
        lambda path, layer: layer.copy(name=layer.name) if path in owners else layer
    )


def _merged(dtype: DType, kernel: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    kernel, down, up = (ops.astype(x, at_least_float32(dtype)) for x in (kernel, down, up))
    return ops.astype(kernel + ops.matmul(down * scale, up), dtype)


def _dense_shapes(model: Model, weights: Weights) -> dict[str, tuple[int, int]]:
    """The shape of the kernel of each dense layer, by the layer's path.

    One that another layer applies is not in the graph, and is known by its weights.
    """
    outer, params = model.layers, by_path(weights.params)
    shapes = {}
    for full, kernel in params.items():
        path, _, name = full.rpartition("/")
        if name != "kernel" or kernel.ndim != 2 or f"{path}/recurrent_kernel" in params:
            continue
        is_inner = path not in outer and not outer.keys().isdisjoint(ancestors(path))
        if is_inner or isinstance(outer.get(path), Dense):
            shapes[path] = kernel.shape
    return shapes
