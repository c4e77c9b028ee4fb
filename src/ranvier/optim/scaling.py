"""Transforms that multiply gradients by one number."""

from dataclasses import field

from ranvier.core.tensor import Tensor
from ranvier.core.tree import Tree
from ranvier.optim.leaves import scaled
from ranvier.optim.schedules import Schedule, ScheduleLike, as_schedule
from ranvier.optim.settings import TUNABLE, Number, factory, number, run_time
from ranvier.optim.transform import Context, Transform, new_count


class Identity(Transform):
    _keeps_rows_apart = _rests_at_zero = True

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        return grads, memory


class Scale(Transform):
    step_size: Number = field(metadata=TUNABLE)

    _keeps_rows_apart = _rests_at_zero = True

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        return scaled(grads, run_time(self.step_size)), memory


class ScaleBySchedule(Transform):
    schedule: Schedule = field(metadata=TUNABLE)

    _keeps_rows_apart = _rests_at_zero = True

    def _init(self, params: Tree) -> Tree:
        return {"count": new_count()}

    def _update(self, grads: Tree, memory: Tree, context: Context) -> tuple[Tree, Tree]:
        self._expect(memory, "count")
        count = memory["count"]
        return scaled(grads, self._factor(count, context)), {"count": count + 1}

    def _factor(self, count: Tensor, context: Context) -> Tensor:
        return self.schedule._at(count)


class ScaleByLearningRate(ScaleBySchedule):
    flip_sign: bool

    def _factor(self, count: Tensor, context: Context) -> Tensor:
        rate = self.schedule._at(count) * context.rate_factor
        return -rate if self.flip_sign else rate

    def _rate(self, memory: Tree) -> Tensor:
        self._expect(memory, "count")
        return self.schedule._at(memory["count"])


@factory
def identity() -> Transform:
    """Leave gradients as they are.

    >>> transform, grads = optim.identity(), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [3.0, -4.0]
    """
    return Identity()


@factory
def scale(step_size: Number) -> Transform:
    """Multiply by `step_size`.

    >>> double = optim.scale(2.0)
    >>> double.update(rv.ones(2), double.init(rv.ones(2)))[0].tolist()
    [2.0, 2.0]
    """
    return Scale(number("step_size", step_size))


@factory
def scale_by_schedule(step_size_fn: ScheduleLike) -> Transform:
    """Multiply by a schedule's value at the number of updates so far.

    >>> transform, grads = optim.scale_by_schedule(lambda count: 2 + count), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [6.0, -8.0]
    """
    return ScaleBySchedule(as_schedule("step_size_fn", step_size_fn))


@factory
def scale_by_learning_rate(learning_rate: ScheduleLike, *, flip_sign: bool = True) -> Transform:
    """Multiply by minus a number or schedule, so that updates go downhill.

    This is the rate that `learning_rate` reads and that `scale_learning_rate` changes.

    >>> transform, grads = optim.scale_by_learning_rate(0.5), rv.asarray([3.0, -4.0])
    >>> updates, _ = transform.update(grads, transform.init(grads))
    >>> [round(x, 3) for x in updates.tolist()]
    [-1.5, 2.0]
    """
    return ScaleByLearningRate(as_schedule("learning_rate", learning_rate, 0), bool(flip_sign))
