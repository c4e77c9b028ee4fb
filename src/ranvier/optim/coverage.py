"""Whether an optimizer makes a step of every parameter's gradient."""

from ranvier.core import tree
from ranvier.core.errors import ArgumentError
from ranvier.core.structure import Path, path_text
from ranvier.core.tree import Tree
from ranvier.optim.masking import Masked
from ranvier.optim.quasi_newton import Lbfgs
from ranvier.optim.scaling import Scale, ScaleBySchedule
from ranvier.optim.transform import GradientTransformation, Transform


def require_all_stepped(optimizer: Transform, params: Tree) -> None:
    """Raise if some gradients would be added to their parameters as they are."""
    stepped = _stepped(optimizer, params)
    if stepped is None:
        raise ArgumentError(
            f"{optimizer!r} has no learning rate, so it would add gradients to the parameters, "
            "which goes uphill. End its chain with optim.scale_by_learning_rate(rate), or with an "
            "optimizer such as optim.adam(1e-3)."
        )
    for path in tree.flatten_with_paths(params)[0]:
        if path not in stepped:
            raise ArgumentError(
                f"The optimizer's mask leaves out {path_text(path)}, so its raw gradient would be "
                "added to it, which goes uphill. To hold parameters still, freeze them with "
                "weights.freeze(...). To train them differently, use optim.multi_transform."
            )


def _stepped(transform: Transform, params: Tree) -> set[Path] | None:
    """The parameters reached by the stages that can turn a gradient downhill, if it has any."""
    if isinstance(transform, Scale | ScaleBySchedule | GradientTransformation | Lbfgs):
        return set(tree.flatten_with_paths(params)[0])
    if isinstance(transform, Masked):
        return _stepped(transform.inner, transform.only_chosen(params))
    fields = (v if isinstance(v, tuple) else (v,) for v in vars(transform).values())
    parts = (
        _stepped(part, params) for field in fields for part in field if isinstance(part, Transform)
    )
    found = [paths for paths in parts if paths is not None]
    return set().union(*found) if found else None
