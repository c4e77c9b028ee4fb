"""Tasks: the part of a loop that is compiled, and what it needs to start and to go on."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

from ranvier import nn, ops, transforms
from ranvier.core import tree
from ranvier.core.arguments import require_function, whole_number
from ranvier.core.errors import DTypeError, Error
from ranvier.core.structure import path_text
from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim.remainders import untracked
from ranvier.train import carry as carries
from ranvier.train.step.tally import Watch
from ranvier.transforms.compiling.jitted import Jitted

Outputs: TypeAlias = Mapping[str, Any]
StepFunction: TypeAlias = Callable[[Tree, Tree, Tensor], tuple[Tree, Outputs]]
InitFunction: TypeAlias = Callable[[Tree, Tensor], Tree]


class Stall(NamedTuple):
    """Why a run may be unable to learn, and the class of the error that says so."""

    kind: type[Error]
    why: str


class Task(abc.ABC):
    """What a loop computes. It is immutable."""

    #: Whether a bad step spoils those after it. If not, a loss of NaN is only a measurement.
    learns = True

    def __init__(self, seed: int) -> None:
        self.seed = whole_number("seed", seed)

    @property
    def model(self) -> nn.Model | None:
        """The model to which each step gives `x` of a batch `(x, y)`. A custom step has none."""
        return None

    @abc.abstractmethod
    def start(self, batch: Tree, weights: Any) -> Tree:
        """The first carry, from the first batch and the `weights` given to `run`, if any."""

    @abc.abstractmethod
    def adopt(self, carry: Tree, batch: Tree) -> Tree:
        """The carry to go on with from another loop's. `batch` is the next one, or None."""

    @abc.abstractmethod
    def step(self, carry: Tree, batch: Tree, key: Tensor) -> tuple[Tree, Outputs]:
        """The next carry, and the outputs."""

    def check(self, batch: Tree) -> None:  # noqa: B027 - A custom step may take any values.
        """Raise if `batch` has values that a step would turn into wrong figures."""

    def check_classes(self, classes: Mapping[str, tuple[str, ...]]) -> None:  # noqa: B027
        """Raise if one of these outputs cannot have targets that are classes. A sole one is ""."""

    def stalls(self, old: Tree, new: Tree) -> tuple[Tensor | bool, Stall] | None:
        """If the step between two traced carries might show that no step can be taken: whether it
        does, and why."""
        return None

    def without_update(self, carry: Tree, steps: int) -> Stall | None:
        """If the `steps` that led from the first carry to this one made no update: why."""
        return None

    def evaluate(self, carry: Tree, batch: Tree, key: Tensor) -> tuple[Tree, Outputs]:
        """A step of validation: the carry as it was, and the outputs."""
        return carry, self.step(carry, batch, key)[1]

    @property
    def cache_key(self) -> Hashable | None:
        """A small value that settles what the steps trace to, or None if they run users' code."""
        return None

    def settings(self, weights: Any) -> dict[str, Any]:
        """What must be unchanged for a resume, by names that files keep and errors show."""
        return {"kind of loop": "custom", "seed": self.seed}

    def carry_types(self, batch: Tree) -> dict[str, str]:
        """The type of each leaf of a first carry, where `settings` do not settle them."""
        return {}

    def watches(self, metric: Any, name: str | None, output: str | None) -> list[Watch]:
        """What `Loop.metric` attaches."""
        found = nn.metrics.get(metric)
        return [Watch(name or figure_name(found.name, output), found, output, None)]

    def modes(self) -> dict[str, str | None]:
        """The step's own figures as far as they are known, and whether less or more is better."""
        return {"loss": "min"}


def figure_name(name: str, output: str | None) -> str:
    """What the figure `name` of one of several outputs is called."""
    return name if output is None else f"{output}_{name}"


def init_and_step_keys(key: Tensor) -> tuple[Tensor, Tensor]:
    """Two independent keys: for `init`, and for the steps to fold their numbers into."""
    keys = ops.random.split(key)
    return keys[0], keys[1]


class CustomTask(Task):
    """The functions given to `Loop`."""

    def __init__(self, step: StepFunction, init: InitFunction, seed: int) -> None:
        super().__init__(seed)
        require_function("step", step, "carry", "batch", "key")
        require_function("init", init, "batch", "key")
        self._step = step

        def first_carry(batch: Tree, key: Tensor) -> Tree:
            carry = init(batch, init_and_step_keys(key)[0])
            leaves, structure = carries.flatten(carry, "The carry that init returns")
            return structure.unflatten(leaves)

        self._init = Jitted(first_carry, is_quiet=True)

    def start(self, batch: Tree, weights: Any) -> Tree:
        carry = self._init(batch, ops.random.key(self.seed))
        return carry if weights is None else carries.with_weights(carry, weights)

    def adopt(self, carry: Tree, batch: Tree) -> Tree:
        if batch is not None:
            wanted = transforms.eval_shape(self._init, batch, ops.random.key(self.seed))
            if tree.flatten(carry)[1] == tree.flatten(untracked(wanted))[1]:
                wanted = untracked(wanted)  # A stored state may have no remainders.
            complaint = "The state's carry does not fit the one that this loop's init makes."
            carries.check_fit(tree.flatten(carry), tree.flatten(wanted), complaint)
        return carry

    def carry_types(self, batch: Tree) -> dict[str, str]:
        carry = transforms.eval_shape(self._init, batch, ops.random.key(self.seed))
        paths, specs, _ = tree.flatten_with_paths(carry)
        return {
            path_text(path): f"{spec.dtype.name} {spec.shape}"
            for path, spec in zip(paths, specs, strict=True)
        }

    def step(self, carry: Tree, batch: Tree, key: Tensor) -> tuple[Tree, Outputs]:
        result: Any = self._step(carry, batch, key)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise DTypeError(
                "A step must return (carry, outputs), where outputs is a dict such as "
                f"{{'loss': loss}}, or {{}}. This one returned {result!r}."
            )
        if not all(isinstance(name, str) for name in result[1]):
            raise DTypeError(f"A step's outputs are named by strings, not {list(result[1])}.")
        return result
