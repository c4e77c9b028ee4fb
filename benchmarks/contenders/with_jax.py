"""Hand-written JAX and Optax, with the batches already on the device."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.jobs import LEARNING_RATE, STEM, Job

_ACTIVATIONS = {
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "gelu": partial(jax.nn.gelu, approximate=False),
}


def prepare(job: Job, variant: str, device: str) -> Callable[[], float]:
    """Variants: one jitted call per `step`, or a `scan` over each epoch. Both donate the state."""
    optimizer = getattr(optax, job.optimizer)(LEARNING_RATE)
    place = partial(jax.device_put, device=jax.devices(device)[0])
    initial = place(initial_parameters(job))

    def step(state, batch):
        params, moments, total = state
        # Adam's count of steps gives each its own noise.
        key = jax.random.key(optax.tree.get(moments, "count")) if job.dropout else None
        loss, gradients = jax.value_and_grad(partial(loss_of, job))(params, *batch, key)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, total + loss

    if variant == "scan":
        feed = [place(job.stacked_batches())]

        @partial(jax.jit, donate_argnums=0)
        def advance(state, batches):
            return jax.lax.scan(lambda state, batch: (step(state, batch), None), state, batches)[0]
    else:
        feed = place(list(zip(*job.stacked_batches(), strict=True)))
        advance = jax.jit(step, donate_argnums=0)

    start = jax.jit(lambda params: (params, optimizer.init(params), jnp.zeros((), jnp.float32)))

    def run() -> float:
        state = start(initial)
        for _ in range(job.epochs):
            for batch in feed:
                state = advance(state, batch)
        return float(state[2]) / (job.epochs * job.steps)

    return run


def initial_parameters(job: Job) -> dict[str, np.ndarray]:
    """Glorot-uniform kernels, made by NumPy so that JAX has nothing to compile for them."""
    generator = np.random.default_rng(0)
    params = {}

    def declare(name, *shape):
        if name.endswith("kernel"):
            limit = np.sqrt(6 / (np.prod(shape[:-2]) * sum(shape[-2:])))
            values = generator.uniform(-limit, limit, shape)
        else:
            values = np.full(shape, name.endswith("scale"))
        params[name] = values.astype(np.float32)
        return jnp.zeros(shape, jnp.float32)

    jax.eval_shape(partial(_forward, job, declare, None), job.example_batch())
    return params


def logits(job: Job, params, x, key=None):
    """The job's model, short of its softmax. Without a `key` nothing is dropped."""
    return _forward(job, lambda name, *shape: params[name], key, x)


def loss_of(job: Job, params, x, y, key):
    """The mean cross-entropy of a batch."""
    # As Ranvier does. By default a GPU would round the factors of a product to 11 bits.
    with jax.default_matmul_precision("highest"):
        scores = logits(job, params, x, key)
    if job.labels_tokens:
        return optax.softmax_cross_entropy_with_integer_labels(scores, y).mean()
    return optax.softmax_cross_entropy(scores, y).mean()


def _forward(job, param, key, x):
    body = partial(_tabular, key=key) if job.kind == "tabular" else _BODIES[job.kind]
    return _dense(param, "head", body(job, param, x), job.classes)


def _dense(param, name, x, width):
    return x @ param(f"{name}/kernel", x.shape[-1], width) + param(f"{name}/bias", width)


def _mlp(job, param, x):
    for layer, width in enumerate(job.widths):
        x = _ACTIVATIONS[job.activation](_dense(param, layer, x, width))
    return x


def _cnn(job, param, x):
    layout, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
    for layer, width in enumerate(job.widths):
        kernel = param(f"{layer}/kernel", 3, 3, x.shape[-1], width)
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=layout)
        x = _ACTIVATIONS[job.activation](x + param(f"{layer}/bias", width))
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")
    return x.reshape(len(x), -1)


def _lstm(job, param, x):
    [units] = job.widths
    recurrent = param("recurrent/kernel", units, 4 * units)

    def cell(state, projected):
        hidden, memory = state
        enter, forget, candidate, leave = jnp.split(projected + hidden @ recurrent, 4, axis=-1)
        memory = jax.nn.sigmoid(forget) * memory + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
        return (jax.nn.sigmoid(leave) * jnp.tanh(memory), memory), None

    zeros = jnp.zeros((len(x), units))
    (hidden, _), _ = jax.lax.scan(
        cell, (zeros, zeros), _dense(param, "in", x.swapaxes(0, 1), 4 * units)
    )
    return hidden


def _normalized(param, name, x, axes=-1):
    x, depth = jax.nn.standardize(x, axes, epsilon=1e-5), x.shape[-1]
    return x * param(f"{name}/scale", depth) + param(f"{name}/bias", depth)


def _blocks(job, param, x):
    rows, tokens, depth = x.shape
    normalized = partial(_normalized, param)
    for block, width in enumerate(job.widths):
        projected = _dense(param, f"{block}/qkv", normalized(f"{block}/first", x), 3 * depth)
        query, key, value = projected.reshape(rows, tokens, 3, job.heads, -1).transpose(
            2, 0, 3, 1, 4
        )
        scores = query @ key.mT * query.shape[-1] ** -0.5
        if job.causal:
            scores = jnp.where(jnp.tri(tokens, dtype=bool), scores, -jnp.inf)
        attention = jax.nn.softmax(scores)
        mixed = (attention @ value).swapaxes(1, 2).reshape(x.shape)
        x = x + _dense(param, f"{block}/out", mixed, depth)
        hidden = _dense(param, f"{block}/up", normalized(f"{block}/second", x), width)
        x = x + _dense(param, f"{block}/down", _ACTIVATIONS[job.activation](hidden), depth)
    return x


def _encoder(job, param, x):
    return _blocks(job, param, x).mean(axis=1)


def _gpt(job, param, x):
    x = param("table/kernel", *job.table)[x] + param("places/kernel", x.shape[1], job.table[1])
    return _normalized(param, "last", _blocks(job, param, x))


def _normalized_conv(param, name, x, filters, size, stride, groups=1):
    """A convolution and batch norm. Unlike the other libraries', it keeps no running moments."""
    x = jax.lax.conv_general_dilated(
        x,
        param(f"{name}/kernel", size, size, x.shape[-1] // groups, filters),
        (stride, stride),
        [(size // 2, size // 2)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    return _normalized(param, name, x, (0, 1, 2))


def _resnet(job, param, x):
    conv = partial(_normalized_conv, param)
    x = jax.nn.relu(conv("stem", x, STEM, 3, 1))
    for block, (before, width, stride) in enumerate(job.stages()):
        branch = jax.nn.relu(conv(f"{block}/first", x, width, 3, stride))
        shortcut = x if width == before else conv(f"{block}/shortcut", x, width, 1, stride)
        x = jax.nn.relu(conv(f"{block}/second", branch, width, 3, 1) + shortcut)
    return x.mean(axis=(1, 2))


def _mobilenet(job, param, x):
    conv = partial(_normalized_conv, param)
    x = jax.nn.relu(conv("stem", x, STEM, 3, 2))
    for block, (before, width, stride) in enumerate(job.stages()):
        x = jax.nn.relu(conv(f"{block}/depthwise", x, before, 3, stride, before))
        x = jax.nn.relu(conv(f"{block}/pointwise", x, width, 1, 1))
    return x.mean(axis=(1, 2))


def _tabular(job, param, x, key):
    for layer, width in enumerate(job.widths):
        x = jax.nn.relu(_normalized(param, f"{layer}/norm", _dense(param, layer, x, width), 0))
        if key is not None:
            kept = jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - job.dropout, x.shape)
            x = jnp.where(kept, x / (1 - job.dropout), 0)
    return x


def _gru(param, name, steps, units, reverse):
    recurrent = param(f"{name}/recurrent/kernel", units, 3 * units)
    bias = param(f"{name}/recurrent/bias", 3 * units)

    def cell(hidden, projected):
        given, kept = jnp.split(projected, 3, -1), jnp.split(hidden @ recurrent + bias, 3, -1)
        reset, update = jax.nn.sigmoid(given[0] + kept[0]), jax.nn.sigmoid(given[1] + kept[1])
        return update * hidden + (1 - update) * jnp.tanh(given[2] + reset * kept[2]), None

    zeros = jnp.zeros((steps.shape[1], units))
    return jax.lax.scan(cell, zeros, _dense(param, name, steps, 3 * units), reverse=reverse)[0]


def _bigru(job, param, x):
    steps = param("table/kernel", *job.table)[x.T]
    ways = [_gru(param, f"gru{way}", steps, job.widths[0], bool(way)) for way in range(2)]
    return jnp.concatenate(ways, axis=-1)


def _recommender(job, param, x):
    return _mlp(job, param, param("table/kernel", *job.table)[x].reshape(len(x), -1))


_BODIES = {
    "mlp": _mlp,
    "cnn": _cnn,
    "lstm": _lstm,
    "encoder": _encoder,
    "recommender": _recommender,
    "gpt": _gpt,
    "resnet": _resnet,
    "mobilenet": _mobilenet,
    "bigru": _bigru,
}
