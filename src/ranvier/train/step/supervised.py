"""The tasks of `trainer` and `evaluator`."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ranvier import nn, ops, optim, transforms
from ranvier.core import dtypes, tree
from ranvier.core.columns import listed
from ranvier.core.errors import ArgumentError, DTypeError, ShapeError, unknown_name
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.nn import Model, Weights
from ranvier.nn.graph.description import describe
from ranvier.nn.graph.execution import ForwardResult
from ranvier.nn.graph.feeding import by_name
from ranvier.nn.losses.selection import measures_distance
from ranvier.optim import remainders
from ranvier.optim.accumulation import gathered_without_update
from ranvier.optim.coverage import require_all_stepped
from ranvier.optim.leaves import wide_leaves
from ranvier.optim.quasi_newton import NEEDS_FULL_PRECISION, Lbfgs
from ranvier.optim.transform import as_transform
from ranvier.train import carry as carries
from ranvier.train.errors import NonFiniteError
from ranvier.train.step import gathering, loss_scaling
from ranvier.train.step.model_text import as_text, outline
from ranvier.train.step.objective import (
    AUXILIARY,
    Score,
    check_heads,
    check_sample_weights,
    output_names,
    score,
    split_batch,
    terms_of,
    total,
    weighted_pass,
)
from ranvier.train.step.rows import Rows, kept_if
from ranvier.train.step.tally import Watch
from ranvier.train.step.task import Outputs, Stall, Task, figure_name

_NOTHING_TO_TRAIN = Stall(
    ArgumentError,
    "Every parameter is frozen. Unfreeze some, or measure the model with an evaluator.",
)
_OVERFLOWING = Stall(
    NonFiniteError,
    "The gradients overflow float16 even with the loss scale at 1, so every step is dropped. "
    "Normalise the inputs and the targets, or use bfloat16.",
)


class Evaluation(Task):
    """Measuring a model in inference mode. The carry is `{"weights": weights}`."""

    learns = False

    def __init__(self, model: Model, loss: Any, loss_weights: Any, seed: int = 0) -> None:
        super().__init__(seed)
        if not isinstance(model, Model):
            raise DTypeError(
                f"Expected a model, not a {type(model).__name__}. A model starts from an input: "
                "nn.Input('x') >> layers."
            )
        self._model = model
        self._terms = terms_of(model, loss, loss_weights)
        check_heads(model, self._terms, self.learns)

    @property
    def model(self) -> Model:
        return self._model

    def start(self, batch: Tree, weights: Any) -> Tree:
        if weights is None:
            raise ArgumentError("An evaluator needs weights to measure: run(batches, weights).")
        return {"weights": _checked(weights)}

    def adopt(self, carry: Tree, batch: Tree) -> Tree:
        return {"weights": _checked(carries.weights_in(carry))}

    def check(self, batch: Tree) -> None:
        if isinstance(batch, tuple | list) and len(batch) == 3:
            check_sample_weights(batch[2])

    def check_classes(self, classes: Mapping[str, tuple[str, ...]]) -> None:
        for output, loss, _ in self._terms:
            if (own := classes.get(output or "")) and measures_distance(loss):
                raise DTypeError(
                    f"The targets are text, such as {listed(own[:3])}, but {as_text(loss)} takes "
                    "quantities. Convert them to numbers, or use a cross-entropy for classes."
                )

    def step(self, carry: Tree, batch: Tree, key: Tensor) -> tuple[Tree, Outputs]:
        return self.evaluate(carry, batch, key)

    def evaluate(self, carry: Tree, batch: Tree, key: Tensor) -> tuple[Tree, Outputs]:
        x, y, sample_weight = split_batch(batch)
        result = weighted_pass(self._model, carry["weights"], x, sample_weight)
        return carry, _outputs(self._score(x, result, y, sample_weight), y)

    @functools.cached_property
    def cache_key(self) -> Hashable | None:
        digest, exact, holds_data = describe(self._traced_parts())
        if self._model.cache_key is None or not exact or holds_data:
            return None
        return type(self), self._model.cache_key, digest

    def settings(self, weights: Any) -> dict[str, Any]:
        terms = " + ".join(
            as_text(loss) + ("" if output is None else f" of {output} times {weight}")
            for output, loss, weight in self._terms
        )
        return {"kind of loop": "evaluator", "model": outline(self._model), "loss": terms}

    def watches(self, metric: Any, name: str | None, output: str | None) -> list[Watch]:
        loss_of = {term.output: term.loss for term in self._terms}
        declared = output_names(self._model)
        if output is not None and declared and output not in declared:
            raise unknown_name("output", output, declared)
        watches = []
        for each in [output] if output is not None else loss_of or declared or [None]:
            found = nn.metrics.get(metric, loss_of.get(each))
            label = name if name and output else figure_name(name or found.name, each)
            watches.append(Watch(label, found, each, loss_of.get(each)))
        return watches

    def modes(self) -> dict[str, str | None]:
        names = [figure_name("loss", term.output) for term in self._terms]
        return dict.fromkeys(["loss", *names, AUXILIARY] if names else [], "min")

    def _score(self, x: Tree, result: ForwardResult, y: Tree, sample_weight: Tree) -> Score:
        """`score`, which blames an input of one axis if the outputs have lost the examples."""
        try:
            return score(self._terms, result, y, sample_weight)
        except ShapeError as error:
            lengths = {output.shape[:1] for output in tree.leaves(result.output)}
            rows = {target.shape[:1] for target in tree.leaves(y)}
            for name, value in by_name(self._model.plan, x).items():
                if value.ndim == 1 and value.shape in rows - lengths:
                    raise ShapeError(
                        f"The input {name!r} has shape {value.shape}, which the model takes for "
                        f"a single example. If it is one feature of {value.shape[0]} examples, "
                        "give it a second axis: frame[['name']] for frame['name'], or x[:, None]."
                    ) from error
            raise

    def _traced_parts(self) -> object:
        """Everything but the model that a step's graph depends on."""
        return self._terms


class Training(Evaluation):
    """Training a model. The carry has "weights" and "optimizer".

    It also has "loss_scale" in float16, "remainders" for half-precision weights, and "added_losses"
    where `MultiSteps` gathers some of those.
    """

    learns = True

    def __init__(
        self, model: Model, loss: Any, loss_weights: Any, optimizer: Any, seed: int, dtype: Any
    ) -> None:
        super().__init__(model, loss, loss_weights, seed)
        if not self._terms:
            raise ArgumentError("A trainer needs a loss, such as 'mean_squared_error'.")
        self._optimizer = as_transform(optimizer)
        self._dtype = dtypes.as_dtype(dtype)
        dtypes.require("Training", self._dtype, "f")

    def start(self, batch: Tree, weights: Any) -> Tree:
        carry = self._first_carry(batch, weights)
        return gathering.prepared(
            carry, self._optimizer, len(self._terms), self._groups(carry, batch)
        )

    def _groups(self, carry: Tree, batch: Tree) -> gathering.Groups:
        if batch is None or not isinstance(self._optimizer, optim.MultiSteps):
            return []
        return gathering.groups_of(self._model, carry["weights"], batch)

    def _first_carry(self, batch: Tree, weights: Any) -> Tree:
        if weights is None:
            if any(step.layer.is_imported for step in self._model.plan.steps):
                raise ArgumentError(
                    "This model was imported, and its weights are not in it. To fine-tune, use "
                    "run(batches, weights). To start from random ones, give model.init(example)."
                )
            weights = self._model.init(split_batch(batch)[0], self.seed, self._dtype)
        elif self._dtype not in (_checked(weights).dtype, dtypes.float32):
            raise DTypeError(
                f"The trainer has dtype={self._dtype}, but the weights are {weights.dtype}. "
                f"Make them with model.init(example, dtype={self._dtype})."
            )
        leaves, structure = carries.flatten(weights, "The weights")
        weights = structure.unflatten(leaves)
        params = weights.trainable
        require_all_stepped(self._optimizer, params)
        if isinstance(self._optimizer, Lbfgs) and (
            dtypes.is_half(weights.dtype) or self._model.plan.half_dtype is not None
        ):
            raise ArgumentError(NEEDS_FULL_PRECISION)
        carry = {"weights": weights, "optimizer": self._optimizer.init(wide_leaves(params))}
        if any(dtypes.is_half(each.dtype) for each in (weights, *tree.leaves(params))):
            carry["remainders"] = remainders.initial(params)
        if dtypes.float16 in (self._model.plan.half_dtype, weights.dtype):
            carry["loss_scale"] = loss_scaling.initial()
        return carry

    def adopt(self, carry: Tree, batch: Tree) -> Tree:
        if not isinstance(carry, dict) or not {"weights", "optimizer"} <= carry.keys():
            raise ArgumentError(
                "This state is not a trainer's, so it has no optimizer to go on with. To start a "
                "fresh one on its weights, use run(batches, state.weights)."
            )
        fresh = self._first_carry(batch, _checked(carry["weights"]))
        groups = carry.get(gathering.ENTRY) or self._groups(fresh, batch)
        adopted = fresh | {name: carry[name] for name in fresh.keys() & carry.keys()}
        adopted["optimizer"] = self._retuned(carry["optimizer"])
        adopted, fresh = (
            gathering.prepared(each, self._optimizer, len(self._terms), groups)
            for each in (adopted, fresh)
        )
        complaint = (
            "The state does not fit this trainer's optimizer. To start a fresh optimizer on its "
            "weights, use run(batches, state.weights)."
        )
        carries.check_fit(tree.flatten(adopted), carries.flatten(fresh, "The carry"), complaint)
        return adopted

    def step(self, carry: Tree, batch: Tree, key: Tensor) -> tuple[Tree, Outputs]:
        x, y, sample_weight = split_batch(batch)
        weights, scale = carry["weights"], carry.get("loss_scale")
        params = weights.trainable
        by_term = gathering.is_by_term(self._optimizer, carry["optimizer"])

        def objective(params: Tree) -> tuple[Tree, Any]:
            result = weighted_pass(self._model, weights.merge(params=params), x, sample_weight, key)
            scored = self._score(x, result, y, sample_weight)
            terms = gathering.terms_of(scored, result.losses, carry.get(gathering.ENTRY, []))
            loss = list(terms.values) if by_term else total(terms.values)
            if scale is not None:
                loss = tree.map(lambda term: term * scale["scale"], loss)
            are_alike = gathering.weigh_alike(self._terms, result, y, sample_weight)
            weight = gathering.weight_of(terms, are_alike, self._optimizer, carry["optimizer"])
            return loss, (total(terms.values), weight, scored, result.weights.buffers)

        def loss_at(params: Tree) -> Tensor:
            loss: Tensor = objective(params)[1][0]
            return loss

        differentiate = _gradient_of_each if by_term else _gradient
        gradients, (loss, weight, scored, buffers) = differentiate(objective, params)
        rows = Rows(gradients if by_term else [gradients], params, self._optimizer)
        gradients = rows.of_gradients(gradients)
        if scale is not None:
            gradients, finite = loss_scaling.unscaled(gradients, scale)
        old = params, carry["optimizer"], carry.get("remainders")
        some, state, rest = rows.take(old)
        if isinstance(self._optimizer, Lbfgs):
            updates, state = self._optimizer.searched(gradients, state, some, loss, loss_at)
        else:
            updates, state = self._optimizer.advance(gradients, state, some, weight, rows.tables)
        if rest is None:
            some = optim.apply_updates(some, updates)
        else:
            some, rest = remainders.updated(some, rest, updates)
        params, optimizer, rest = rows.put(old, (some, state, rest))
        new = {**carry, "optimizer": optimizer}
        if rest is not None:
            new["remainders"] = rest
        new["weights"] = weights.merge(params=params, buffers=buffers)
        if scale is not None:
            new = kept_if(finite, new, carry)
            new["loss_scale"] = loss_scaling.adjusted(scale, finite)
        # Trees sort their keys, and "loss" should come first.
        return new, {"loss": scored.figures["loss"], **_outputs(scored, y)}

    def stalls(self, old: Tree, new: Tree) -> tuple[Tensor | bool, Stall] | None:
        before, after = tree.leaves(old["weights"]), tree.leaves(new["weights"])
        if before and all(map(operator.is_, before, after)):
            return True, _NOTHING_TO_TRAIN
        if "loss_scale" in old:
            return loss_scaling.is_stuck(old["loss_scale"], new["loss_scale"]), _OVERFLOWING
        return None

    def without_update(self, carry: Tree, steps: int) -> Stall | None:
        if "loss_scale" in carry and loss_scaling.dropped_all(carry["loss_scale"], steps):
            return Stall(
                NonFiniteError,
                f"The gradients overflowed float16 in every step, of {steps}, while the loss scale "
                "was coming down. Take more steps, normalise the data, or use bfloat16.",
            )
        if gathered := gathered_without_update(carry["optimizer"]):
            return Stall(
                ArgumentError,
                f"MultiSteps is still gathering its first period, and has {gathered} of its "
                "batches. Take more steps, or lower every_k_schedule.",
            )
        return None

    def settings(self, weights: Any) -> dict[str, Any]:
        settings = super().settings(weights) | {
            "kind of loop": "trainer",
            "optimizer": repr(self._optimizer),
            "seed": self.seed,
            "dtype": self._dtype.name,
        }
        if weights is not None:
            settings["choice of frozen parameters"] = _checked(weights).frozen
        return settings

    def _retuned(self, state: Tree) -> Tree:
        """An optimizer's state with this one's rates and limits."""
        retuned = self._optimizer.retune(state)
        # `retune` works the scheduled rate out with the host's mathematics. Where that only rounds
        # differently, the compiled step's value stays, since handlers may derive a rate from it.
        old, new = state["scheduled_rate"], retuned["scheduled_rate"]
        if old is not None and new is not None and math.isclose(old, new, rel_tol=1e-6):
            retuned["scheduled_rate"] = old
        return retuned

    def _traced_parts(self) -> object:
        return self._terms, self._optimizer.structure()


def _gradient(objective: Callable[[Tree], Any], params: Tree) -> Any:
    return transforms.grad(objective, has_aux=True)(params)


def _gradient_of_each(objective: Callable[[Tree], Any], params: Tree) -> Any:
    """As `_gradient`, for a list of losses: one forward pass, and a backward pass for each."""
    losses, pullback, extras = transforms.vjp(objective, params, has_aux=True)
    seeds = ([ops.full_like(loss, loss is chosen) for loss in losses] for chosen in losses)
    return [pullback(seed)[0] for seed in seeds], extras


def _outputs(scored: Score, y_true: Tree) -> Outputs:
    *_, figures, y_pred, sample_weight = scored
    return {**figures, "y_true": y_true, "y_pred": y_pred, "sample_weight": sample_weight}


def _checked(weights: Any) -> Weights:
    if not isinstance(weights, Weights):
        raise DTypeError(
            f"Expected Weights, such as state.weights or model.init(example), not {weights!r}."
        )
    return weights
