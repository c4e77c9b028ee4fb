"""From hidden states to one vector for each text, as sentence-transformers' files say."""

from __future__ import annotations

from collections.abc import Sequence

from ranvier import nn, ops
from ranvier.core.errors import ArgumentError, ShapeError, UnsupportedError, printable, unknown_name
from ranvier.core.tensor import Tensor
from ranvier.pretrained.configuration import Config
from ranvier.pretrained.repository import WEIGHTS, Files
from ranvier.pretrained.source import Source
from ranvier.storage.errors import interpreting, quoted

_SETTINGS = "config_sentence_transformers.json"
# Each mode, and the flag that older files have for it, in the order of their outputs.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = {
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.linear.Identity": "linear",
}


class _Pool(nn.Layer):
    """Each of these summaries of the steps from `start` on, side by side."""

    modes: tuple[str, ...]
    start: int

    def apply(self, scope: nn.Scope, x: Tensor) -> Tensor:
        mask, steps = scope.mask_of(x), ops.arange(x.shape[1])
        present = ops.ones(x.shape[:2], dtype=bool) if mask is None else mask
        last = ops.sum(present, axis=1, keepdims=True) - 1
        first = ops.minimum(last, self.start)
        kept = present & (steps >= first)

        def total(shares: Tensor) -> tuple[Tensor, Tensor]:
            shares = scope.floating(shares)[..., None]
            return ops.sum(x * shares, axis=1), ops.sum(shares, axis=1)

        def summary(mode: str) -> Tensor:
            if mode == "max":
                return ops.max(ops.where(kept[..., None], x, -ops.inf), axis=1)
            if mode in ("cls", "lasttoken"):
                return total(steps == (first if mode == "cls" else last))[0]
            summed, count = total(ops.where(kept, steps + 1, 0) if mode == "weightedmean" else kept)
            return summed / (ops.sqrt(count) if mode == "mean_sqrt_len_tokens" else count)

        return scope.masked(ops.concat([summary(mode) for mode in self.modes], axis=1), None)


class _Project(nn.Layer):
    """A dense layer that holds its own tensors, which are not among the model's weights."""

    kernel: Tensor
    bias: Tensor | None
    activation: str

    def apply(self, scope: nn.Scope, x: Tensor) -> Tensor:
        bias = None if self.bias is None else scope.floating(self.bias)
        y = nn.functional.dense(x, scope.floating(self.kernel).T, bias)
        return scope.activate(self.activation, y)


class _UnitLength(nn.Layer):
    def apply(self, scope: nn.Scope, x: Tensor) -> Tensor:
        return x / ops.maximum(ops.sqrt(ops.sum(x * x, axis=1, keepdims=True)), 1e-12)


def prompt_text(files: Files, name: str | None) -> str:
    """What goes before each text: the prompt of this name, or else the repository's default."""
    settings = files.config(_SETTINGS)
    prompts = settings.section("prompts")
    name = settings.get("default_prompt_name") if name is None else name
    if name is None:
        return ""
    if not prompts.options:
        raise ArgumentError(
            f"{quoted(files.origin)} has no prompts, so none is called {name!r}. If its "
            "description asks for one, put that before each text."
        )
    if not isinstance(name, str) or name not in prompts.options:
        raise unknown_name("prompt", name, map(printable, prompts.options))
    return str(prompts.get(name, ""))


def embedder(source: Source, model: nn.Model, prompt: str) -> nn.Model:
    """The model that gives the embeddings of images, or of texts which start with `prompt`."""
    files, hidden = source.files, source.network.hidden
    if source.task != "features":
        if hidden is None:
            raise UnsupportedError(f"{quoted(files.origin)} is no model for embeddings.")
        model = model.upto(hidden)
    if source.network.vision is not None:
        return model >> source.network.vision.pool
    files.config(_SETTINGS).require(model_type="SentenceTransformer", truncate_dim=None)
    files.config("sentence_bert_config.json").require(
        transformer_task="feature-extraction", processing_kwargs={}
    )
    pooling, later = _modules(files)
    start = 0 if pooling.flag("include_prompt", True) else _steps_of(source, prompt)
    return model >> _Pool(_modes(pooling), start) >> nn.Block(later)


def _modules(files: Files) -> tuple[Config, list[nn.Layer]]:
    """The options of the pooling, and the layers that follow it."""
    if "modules.json" not in files:
        return Config(files.origin, {}), []
    with interpreting(files.path("modules.json")):
        modules = [(_kind(each["type"]), each["path"]) for each in files.json("modules.json")]
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not {*kinds[2:]} <= {"Dense", "Normalize"}:
        raise UnsupportedError(
            f"{quoted(files.path('modules.json'))} has the modules {printable(', '.join(kinds))}. "
            "Ranvier supports a Transformer, then Pooling, and then Dense and Normalize."
        )
    later = [_dense(files, at) if kind == "Dense" else _UnitLength() for kind, at in modules[2:]]
    return _options(files, modules[1][1]), later


def _options(files: Files, folder: str) -> Config:
    """Those of a module that must have some."""
    return files.config(f"{folder}/config.json", required=True)


def _dense(files: Files, folder: str) -> nn.Layer:
    config, name, pooled = _options(files, folder), f"{folder}/{WEIGHTS}", "sentence_embedding"
    config.require(use_residual=False, module_input_name=pooled, module_output_name=pooled)
    shape = (config.size("out_features"), config.size("in_features"))
    bias = {"linear.bias": shape[:1]} if config.flag("bias", True) else {}
    needed, tensors = {"linear.weight": shape, **bias}, files.tensors.get(name, {})
    if {key: tensor.shape for key, tensor in tensors.items()} != needed:
        raise ShapeError(f"{quoted(files.path(name))} must be there, with the tensors {needed}.")
    function = config.choice("activation_function", next(iter(_ACTIVATIONS)), _ACTIVATIONS)
    return _Project(tensors["linear.weight"], tensors.get("linear.bias"), function)


def _kind(class_path: str) -> str:
    """The name of a class of sentence-transformers, whose modules move between its releases."""
    is_theirs = class_path.startswith("sentence_transformers.")
    return class_path.rpartition(".")[2] if is_theirs else class_path


def _modes(pooling: Config) -> tuple[str, ...]:
    flagged = [mode for mode, flag in _MODES.items() if pooling.flag(flag)]
    given = pooling.get("pooling_mode", flagged or "mean")
    modes: Sequence[str] = given if isinstance(given, list) and given else [given]
    if not all(mode in tuple(_MODES) for mode in modes):
        raise pooling.unsupported("pooling_mode", f"It supports {', '.join(_MODES)}.")
    return tuple(modes)


def _steps_of(source: Source, prompt: str) -> int:
    """How many tokens of a text are its prompt's, with the special ones that come first."""
    if not prompt:
        return 0
    encoding = source.tokenizer.backend.encode(prompt)
    return len(encoding.ids) - sum(encoding.special_tokens_mask[-1:])
