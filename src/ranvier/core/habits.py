"""What users of NumPy, JAX, Keras and PyTorch type from habit, and how Ranvier spells it.

This table only words errors. It is read after a lookup or a call has failed, so it adds no name and
slows nothing that works.
"""

import functools
import inspect
import re
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NoReturn, ParamSpec, TypeVar

from ranvier.core.errors import KeywordError, MissingAttributeError

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Class = TypeVar("_Class", bound=type)

_TRAINER = "train.trainer(model, loss, optimizer)"

#: By module or class: habits, with spaces between them, and our spelling, in which `{}` is the
#: habit in lower case. Under "keywords", the advice is the first spelling that the call takes, and
#: under "f()" are the keywords that the function `f` has no option for.
HABITS: dict[str, dict[str, str]] = {
    "ranvier": {
        **{f"arc{f}": f"rv.a{f}" for f in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
        "cross diagonal outer trace det inv solve cholesky svd": "rv.linalg.{}",
        "softmax log_softmax relu gelu silu softplus elu leaky_relu": "nn.activations.{}",
        "randint normal uniform bernoulli": "rv.random.{}",
        "amax": "rv.max",
        "amin": "rv.min",
        "absolute": "rv.abs",
        "array tensor as_tensor from_numpy convert_to_tensor": "rv.asarray",
        "cast": "rv.astype",
        "cat concatenate hstack vstack": "rv.concat",
        "checkpoint": "rv.remat",
        "chunk": "rv.split",
        "clamp": "rv.clip",
        "clz": "rv.count_leading_zeros",
        "compile": "rv.jit",
        "cumprod": "rv.cumulative_prod",
        "cumsum": "rv.cumulative_sum",
        "device_put": "x.to_device(device)",
        "dot mm bmm": "rv.matmul",
        "expit": "rv.sigmoid",
        "fori_loop": "rv.scan or rv.while_loop",
        "gammaln": "rv.lgamma",
        "identity": "rv.eye",
        "jacfwd": "rv.jacobian(fn, mode='forward')",
        "jacrev": "rv.jacobian",
        "lax numpy scipy special": "the functions of rv itself, such as rv.scan and rv.lgamma,",
        "make_jaxpr": "rv.make_graph",
        "manual_seed": "rv.random.key(seed)",
        "matrix_exp": "rv.linalg.expm",
        "mod": "rv.remainder",
        "ndarray Array": "rv.Tensor",
        "no_grad detach": "rv.stop_gradient",
        "norm": "rv.linalg.vector_norm or rv.linalg.matrix_norm",
        "percentile": "rv.quantile(x, q / 100)",
        "popcount population_count": "rv.bitwise_count",
        "power": "rv.pow",
        "psi": "rv.digamma",
        "rand": "rv.random.uniform(key, shape)",
        "randn": "rv.random.normal(key, shape)",
        "ravel flatten": "x.flatten()",
        "ravel_pytree flatten_util": "rv.tree.ravel",
        "ShapeDtypeStruct": "rv.Spec",
        "swapaxes": "rv.moveaxis or rv.permute_dims",
        "topk": "rv.top_k",
        "transpose permute": "rv.permute_dims",
        "tree_map": "rv.tree.map",
        "tree_util": "rv.tree",
        "unique": "rv.unique_values",
        "unsqueeze": "rv.expand_dims",
    },
    "ranvier.linalg": {
        "eig": "rv.linalg.eigh, for a symmetric matrix,",
        "eigvals": "rv.linalg.eigvalsh, for a symmetric matrix,",
        "kron": "rv.kron",
        "matrix_exp": "rv.linalg.expm",
        "norm": "rv.linalg.vector_norm or rv.linalg.matrix_norm",
        "triangular_solve": "rv.linalg.solve_triangular",
    },
    "ranvier.random": {
        "integers": "rv.random.randint",
        "PRNGKey seed default_rng RandomState": "rv.random.key(seed)",
        "rand random": "rv.random.uniform(key, shape)",
        "randn standard_normal": "rv.random.normal(key, shape)",
        "shuffle": "rv.random.permutation",
    },
    "ranvier.tree": {
        "ravel_pytree": "rv.tree.ravel",
        "structure": "rv.tree.flatten(tree)[1]",
        **{f"tree_{f}": f"rv.tree.{f}" for f in ("map", "leaves", "flatten", "unflatten")},
    },
    "ranvier.nn": {
        "ReLU GELU ELU SELU CELU SiLU Mish Sigmoid Softmax Softplus Tanh": "nn.Activation('{}')",
        "relu gelu elu selu silu sigmoid softmax log_softmax softplus tanh": "nn.activations.{}",
        "BCELoss BCEWithLogitsLoss": "nn.losses.binary_cross_entropy",
        "CrossEntropyLoss NLLLoss": "nn.losses.categorical_cross_entropy",
        "LeakyReLU": "nn.Activation('leaky_relu')",
        "Linear": "nn.Dense",
        "LogSoftmax": "nn.Activation('log_softmax')",
        "Module": "nn.Layer",
        "MSELoss": "nn.losses.mean_squared_error",
        "MultiheadAttention": "nn.MultiHeadAttention",
        "one_hot": "rv.one_hot",
        "Parameter": "scope.param(name, shape, init), in a layer's apply,",
        "Sequential": "nn.Block",
    },
    "ranvier.optim": {
        "Adam AdamW Adagrad Lamb RAdam RMSprop SGD LBFGS": "optim.{}",
        "inject_hyperparams": "optim.set_learning_rate(state, rate)",
        "lr_scheduler": "a schedule, such as optim.cosine_decay_schedule, as the rate",
        "partition": "optim.multi_transform",
        "set_to_zero": "weights.freeze(name)",
    },
    "ranvier.data": {"DataLoader TensorDataset": "data.batches((x, y), size)"},
    "Tensor": {
        "abs argsort clip exp log round sigmoid sort sqrt tanh": "rv.{}(x)",
        "backward grad requires_grad requires_grad_": "rv.grad(fn)(x)",
        "clamp": "rv.clip(x, low, high)",
        "clone copy contiguous": "x itself, which cannot change,",
        "cpu cuda": "x.to_device(device)",
        "cumsum": "rv.cumulative_sum(x, axis)",
        "detach": "rv.stop_gradient(x)",
        "dim": "x.ndim",
        "dot matmul": "x @ y",
        "double float half long": "x.astype(dtype)",
        "numel": "x.size",
        "numpy": "np.asarray(x)",
        "permute transpose swapaxes": "rv.permute_dims(x, axes) or x.mT",
        "ravel": "x.flatten()",
        "softmax": "nn.activations.softmax(x)",
        "to": "x.astype(dtype) or x.to_device(device)",
        "unsqueeze": "rv.expand_dims(x, axis)",
        "view": "x.reshape(shape)",
    },
    "Model": {
        "add": "model >> layer",
        "apply forward eval": "model.predict(weights, x) or model.build()",
        "compile": _TRAINER,
        "evaluate": "train.evaluator(model, loss).run(batches, weights)",
        "fit train": f"{_TRAINER}.run(data.batches((x, y), 32), epochs=5)",
        "load_weights load_state_dict": "nn.load(path) or nn.from_pytorch",
        "parameters state_dict get_weights": "model.init(example), or a run's state.weights,",
        "save save_weights": "nn.save(path, model, weights)",
    },
    "Transform": {"step zero_grad apply_gradients": "optimizer.update(grads, state, params)"},
    "trainer()": {
        "lr learning_rate": "the optimizer's, as in optim.adam(0.001),",
        "metrics": "loop.metric(name)",
        "epochs max_epochs batch_size": "loop.run(data.batches((x, y), size), epochs=5)",
    },
    "run()": {
        "batch_size shuffle": "data.batches((x, y), size, shuffle=True)",
        "callbacks": "loop.early_stop, loop.checkpoint or loop.on",
        "class_weight sample_weight": "data.batches((x, y, sample_weight), size)",
        "initial_epoch": "resume=True or loop.from_state(state)",
        "validation_data validation_split": "loop.validate(batches)",
    },
    "keywords": {
        "alpha rho": "decay",
        "batch_size": "size",
        "beta_1 beta1": "b1",
        "beta_2 beta2": "b2",
        "betas": "b1",
        "bias": "use_bias",
        "dim": "axis",
        "ddof": "correction",
        "donate_argnums donate_argnames": "donate",
        "drop_remainder": "drop_last",
        "embedding_dim output_dim": "width",
        "eps": "epsilon",
        "epsilon": "eps",
        "history_size maxcor": "memory_size",
        "in_dims": "in_axes",
        "input_dim num_embeddings": "count",
        "keepdim": "keepdims",
        "lr": "learning_rate",
        "num_heads": "heads",
        "out_dims": "out_axes",
        "out_features out_channels hidden_size features": "units filters",
        "p": "rate",
        "pool_size kernel_size": "size",
        "static_argnums static_argnames": "static",
        "steps_per_epoch": "iterations",
        "stride": "strides",
        "verbose": "progress",
    },
}

# Keras and PyTorch have a layer for each rank, and longer words.
_LAYER_WORDS = {"[123][dD]": "", "Pooling": "Pool", "Average": "Avg", "Normalization": "Norm"}


def missing(owner: str, name: str, known: Container[str] = ()) -> MissingAttributeError:
    """The error for the attribute `name` of a module or class, which has those that are `known`."""
    ours = _spelling(owner, name)
    if ours is None and owner == "ranvier.nn":
        plain = name
        for theirs, word in _LAYER_WORDS.items():
            plain = re.sub(theirs, word, plain)
        ours = f"nn.{plain}" if plain in known else None
    what = f"module {owner!r}" if owner.startswith("ranvier") else f"{owner!r} object"
    advice = f". Use {ours} in its place." if ours else ""
    return MissingAttributeError(f"{what} has no attribute {name!r}{advice}")


def check_keywords(function: Callable[..., Any], given: Iterable[str]) -> None:
    """After a call has failed: raise if it had a keyword that `function` spells otherwise."""
    name, takes = function.__name__, inspect.signature(function).parameters
    for keyword in given:
        spellings = (_spelling("keywords", keyword) or "").split()
        ours = next((f"{each}=" for each in spellings if each in takes), None)
        if keyword not in takes and (ours := ours or _spelling(f"{name}()", keyword)):
            raise KeywordError(
                f"{name} has no option {keyword}=. Use {ours} in its place."
            ) from None


def with_keyword_advice(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`function`, explaining keywords. It adds a call, so it is for those that set things up."""

    @functools.wraps(function)
    def advised(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            return function(*args, **kwargs)
        except TypeError:
            check_keywords(function, kwargs)
            raise

    return advised


class _Absent:
    """Refuses to be read. A `__getattr__` would slow the reading of every other attribute."""

    def __init__(self, owner: str, name: str) -> None:
        self._habit = owner, name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise missing(*self._habit)


def with_attribute_advice(cls: _Class) -> _Class:
    """`cls`, whose errors for the table's names give our spelling."""
    for name in " ".join(HABITS[cls.__name__]).split():
        setattr(cls, name, _Absent(cls.__name__, name))
    cls.__dir__ = _present_names  # type: ignore[assignment, method-assign]
    return cls


def _present_names(self: object) -> list[str]:
    names = object.__dir__(self)
    return [name for name in names if not isinstance(inspect.getattr_static(self, name), _Absent)]


def _spelling(owner: str, name: str) -> str | None:
    rows: Mapping[str, str] = HABITS.get(owner, {})
    found = (ours.format(name.lower()) for habits, ours in rows.items() if name in habits.split())
    return next(found, None)
