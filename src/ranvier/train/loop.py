"""The loop, as users build it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Generator, Mapping
from typing import Any

from ranvier.core import dtypes, habits, tracing
from ranvier.core.arguments import finite, require_function, whole_number
from ranvier.core.dtypes import DTypeLike
from ranvier.core.errors import ArgumentError, DTypeError, TraceError, unknown_name
from ranvier.core.profile import Profile
from ranvier.nn import Model
from ranvier.storage.errors import StrPath
from ranvier.train.events import EVENTS
from ranvier.train.feeds.base import Source
from ranvier.train.handlers.base import Handler
from ranvier.train.handlers.checkpointing import Checkpointing
from ranvier.train.handlers.logs import CsvFile, Log, TensorBoardFolder
from ranvier.train.handlers.monitors import EarlyStop, Monitor, ReduceOnPlateau
from ranvier.train.handlers.plotting import LivePlot
from ranvier.train.handlers.user import UserHandler
from ranvier.train.handlers.validation import Validation
from ranvier.train.options import Options, as_path, optional_count
from ranvier.train.run.recipe import Recipe
from ranvier.train.run.runner import Run
from ranvier.train.state import State, record_of, view_of
from ranvier.train.step.supervised import Evaluation, Training
from ranvier.train.step.task import CustomTask, InitFunction, StepFunction
from ranvier.train.step.traced import StepDefinition
from ranvier.train.strategies.parallel import DataParallel


class Loop:
    """A compiled step, run over batches and epochs. It is immutable: each method gives a new loop.

    `init(batch, key)` makes the first carry, and `step(carry, batch, key)` gives the next one and
    a dict of outputs. Both are traced, as by `rv.jit`. The scalars among the outputs become the
    metrics: means over the epoch, in which a batch counts by its rows. The key of a step depends on
    `seed` and the step's number alone. `trainer` and `evaluator` make the usual loops.

    >>> def step(w, x, key):
    ...     loss, gradient = rv.value_and_grad(lambda w: rv.mean((x - w) ** 2))(w)
    ...     return w - 0.5 * gradient, {"loss": loss}
    >>> loop = train.Loop(step, lambda x, key: 0.0)
    >>> loop.run([np.float32([2, 4])], epochs=2).carry.item()
    epoch 1/2  loss 10
    epoch 2/2  loss 1
    3.0
    """

    def __init__(self, step: StepFunction, init: InitFunction, seed: int = 0) -> None:
        self._recipe = Recipe(StepDefinition(CustomTask(step, init, seed)))

    def metric(self, metric: Any, name: str | None = None, *, output: str | None = None) -> Loop:
        """Also measure `metric`: a name from `nn.metrics`, a function or an `nn.Metric`.

        With several outputs it measures the one named `output`, or else each that has a loss, as
        "{output}_{name}". A custom step must have "y_true" and "y_pred" among its outputs.
        """
        if not isinstance(name, str | None):
            raise DTypeError(f"A metric's name is a string, not {name!r}. Attach one at a time.")
        task, watches = self._recipe.definition.task, self._recipe.definition.watches
        for watch in task.watches(metric, name, output):
            if watch.name in (other.name for other in watches):
                raise ArgumentError(
                    f"The loop has a metric called {watch.name!r} already. Give this one a name."
                )
            watches += (watch,)
        return _loop(self._recipe._replace(definition=StepDefinition(task, watches)))

    def on(
        self,
        event: str,
        handler: Callable[[State], State | None],
        every: int = 1,
        *,
        once: int | None = None,
        when: Callable[[State], object] | None = None,
    ) -> Loop:
        """Call `handler(state)` at `event`. It returns None, or the state to go on with.

        The events are "started", "epoch_started", "iteration_started", "iteration_completed",
        "epoch_completed", "epoch_halted", "halted" and "completed". `every=n` picks each nth step
        or epoch since the first start, `once=n` the nth alone, and `when(state)` those for which
        it is true. Steps between those that `every` or `once` picks run in one compiled call.

        >>> loop = train.Loop(lambda c, x, key: (c, {}), lambda x, key: 0)
        >>> loop = loop.on("iteration_completed", lambda state: print(state.step), every=4)
        >>> state = loop.run(range(5), epochs=2, progress=False)
        4
        8
        """
        if event not in EVENTS:
            raise unknown_name("event", event, EVENTS)
        require_function("A handler", handler, "state")
        if when is not None:
            require_function("when", when, "state")
        every = whole_number("option every", every, 1)
        once = int(once) or None if isinstance(once, bool) else optional_count("option once", once)
        if once is not None and every != 1:
            raise ArgumentError("Give a handler every= or once=, but not both.")
        return self._with(UserHandler(event, handler, every, once, when))

    def validate(self, batches: Source, *, name: str = "validation") -> Loop:
        """At each epoch's end, measure the loss and metrics on `batches`, as "{name}_loss" etc.

        A model runs in inference mode. A custom loop runs its step and drops the new carry.
        """
        if any(isinstance(h, Validation) and h.name == name for h in self._recipe.handlers):
            raise ArgumentError(f"The loop has a pass called {name!r}. Give this one name=...")
        return self._with(Validation(batches, name))

    def early_stop(
        self,
        monitor: str,
        patience: int = 3,
        restore_best: bool = False,
        *,
        mode: str | None = None,
        min_delta: float = 0.0,
    ) -> Loop:
        """Halt once `monitor` has gone `patience` epochs without improving by over `min_delta`.

        With `restore_best` the run returns the best epoch's weights, whether it halts or completes.
        `mode` is "min" or "max"; losses and built-in metrics know their own.
        """
        watched = Monitor(monitor, mode, min_delta)
        return self._with(EarlyStop(watched, whole_number("patience", patience, 0), restore_best))

    def reduce_lr_on_plateau(
        self,
        monitor: str,
        factor: float = 0.1,
        patience: int = 10,
        *,
        mode: str | None = None,
        min_delta: float = 0.0,
        min_lr: float = 0.0,
    ) -> Loop:
        """Multiply the learning rate by `factor` after each `patience` epochs with no improvement.

        It scales a schedule too, goes no lower than `min_lr`, and compiles nothing.
        """
        if not 0 < finite("factor", factor) < 1:
            raise ArgumentError(f"factor must lie between 0 and 1, not {factor}.")
        return self._with(
            ReduceOnPlateau(
                Monitor(monitor, mode, min_delta),
                whole_number("patience", patience, 0),
                float(factor),
                finite("min_lr", min_lr, least=0),
            )
        )

    def stop_on_non_finite(self, monitor: str = "loss") -> Loop:
        """Raise `NonFiniteError`, naming the step, as soon as `monitor` is NaN or infinite.

        A run does that by itself for its losses and weights. This adds any other figure, and waits
        for the device after each call. No handler and no checkpoint sees that step.
        """
        return _loop(self._recipe._replace(monitors=(*self._recipe.monitors, monitor)))

    def keep_going(self) -> Loop:
        """Go on when a loss or the weights stop being finite, or when nothing can be learnt.

        >>> loop = train.Loop(lambda w, x, key: (w, {"loss": 1 / x}), lambda x, key: 0.0)
        >>> loop.keep_going().run([0.0], progress=False).metrics
        {'loss': inf}
        """
        return _loop(self._recipe._replace(keeps_going=True))

    def checkpoint(
        self,
        folder: StrPath,
        every: int | None = None,
        keep: int | None = 3,
        best: str | None = None,
        *,
        mode: str | None = None,
    ) -> Loop:
        """Save the state in `folder`: at each epoch's end, every `every` steps, and on a stop.

        The newest `keep` checkpoints stay (all, with None), and so does that of the epoch in which
        the figure `best` was best. Run with `resume=True` to go on from them. That takes the same
        settings, data and handlers, but for handlers that only watch.
        """
        counts = optional_count("option every", every), optional_count("option keep", keep)
        monitor = None if best is None else Monitor(best, mode)
        return self._with(Checkpointing(as_path(folder), *counts, monitor))

    def log_csv(self, path: StrPath) -> Loop:
        """Keep the history in a CSV file, a row an epoch. Only `overwrite` replaces other work.

        If the file cannot be written for a while, the run warns, goes on and catches up later.
        """
        return self._logging(Log(as_path(path), CsvFile))

    def log_tensorboard(self, folder: StrPath) -> Loop:
        """Keep the history in `folder` for TensorBoard. Needs `ranvier[tensorboard]`."""
        return self._logging(Log(as_path(folder), TensorBoardFolder))

    def live_plot(self) -> Loop:
        """In a notebook, show `plot(state.history)` and redraw it as epochs end."""
        return self._with(LivePlot())

    def data_parallel(self, devices: int | None = None) -> Loop:
        """Divide each batch among the `xla` devices: all of them, or `devices` in each process.

        The results are those of one device, within rounding. After `jax.distributed.initialize`
        the run spans the processes, each of which runs the same script on the same source and
        reads its own share of the rows. Process 0 alone writes checkpoints, logs and progress.

        >>> loop = train.Loop(lambda total, x, key: (total + rv.sum(x), {}), lambda x, key: 0)
        >>> loop.data_parallel().run(data.batches(np.arange(10), 8), progress=False).carry.item()
        45
        """
        strategy = DataParallel(optional_count("number of devices", devices))
        return _loop(self._recipe._replace(strategy=strategy))

    def from_state(self, state: State) -> Loop:
        """Go on from `state`, even if it was halted, or came from other settings or data.

        The shapes must fit. If the settings are the same and the data gives the batches that it
        would have given next, the result is the unbroken run's. Only `resume=True` checks that.
        """
        if not isinstance(state, State):
            raise DTypeError(
                f"from_state takes a State, not a {type(state).__name__}. Read a file with "
                "train.load_state, or start from weights with run(batches, weights)."
            )
        return _loop(self._recipe._replace(origin=record_of(state)))

    @habits.with_keyword_advice
    def run(
        self,
        batches: Source,
        weights: Any = None,
        *,
        epochs: int | None = 1,
        iterations: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        progress: bool = True,
    ) -> State:
        """Run until `epochs` are finished, counted from the first start, and give the state.

        `batches` is what `data.batches` gives, an iterable of batches, or a function from the
        epoch to one. `weights` starts a fresh optimizer on them. `epochs=None` runs until a handler
        halts, and `iterations` caps the steps of an epoch. `resume=True` goes on from the newest
        good checkpoint, if there is one; `overwrite=True` starts afresh, and deletes the old
        checkpoints and logs once the new run has something to put in their place.

        On Ctrl-C or SIGTERM the loop finishes its step, writes a checkpoint if it has a folder,
        and raises `KeyboardInterrupt` or `SystemExit` with the state as the attribute `state`.
        Any other error during the run also saves the last whole state, and carries it.
        """
        options = Options(batches, weights, epochs, iterations, resume, overwrite, progress)
        with contextlib.ExitStack() as resources:
            return view_of(Run(self._recipe, self._checked(options), resources).to_the_end())

    def stream(
        self,
        batches: Source,
        weights: Any = None,
        *,
        epochs: int | None = 1,
        iterations: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        progress: bool = True,
    ) -> Generator[State, None, None]:
        """Like `run`, but yield the state after each epoch. The last is the one `run` would give.

        >>> loop = train.Loop(lambda total, x, key: (total + x, {}), lambda x, key: 0)
        >>> [state.carry.item() for state in loop.stream([1, 2], epochs=3, progress=False)]
        [3, 6, 9]
        """
        options = Options(batches, weights, epochs, iterations, resume, overwrite, progress)
        return _stream(self._recipe, self._checked(options))

    def explain(self, batches: Source, weights: Any = None) -> str:
        """How the backend runs a step on the first of `batches`, as `jitted.explain` says it."""
        with self._bare_run(batches, weights) as run:
            return run.stepper.explain(run.state)

    def profile(self, batches: Source, weights: Any = None) -> Profile:
        """The time, GFLOP/s, bytes and layer of each kernel of a step on the first of `batches`."""
        with self._bare_run(batches, weights) as run:
            return run.stepper.profile(run.state)

    @contextlib.contextmanager
    def _bare_run(self, batches: Source, weights: Any) -> Generator[Run, None, None]:
        with contextlib.ExitStack() as resources:
            yield Run(
                Recipe(self._recipe.definition, strategy=self._recipe.strategy),
                Options(batches, weights),
                resources,
            )

    def _with(self, handler: Handler) -> Loop:
        key = handler.memory_key
        if key is not None and any(other.memory_key == key for other in self._recipe.handlers):
            raise ArgumentError(f"The loop has the handler {key!r} already, and takes only one.")
        return _loop(self._recipe._replace(handlers=(*self._recipe.handlers, handler)))

    def _logging(self, log: Log) -> Loop:
        """Two writers of one log would each add every epoch, so asking again changes nothing."""
        logs = [each for each in self._recipe.handlers if isinstance(each, Log)]
        kept = {(each.format, os.path.realpath(each.path)) for each in logs}
        return self if (log.format, os.path.realpath(log.path)) in kept else self._with(log)

    def _checked(self, options: Options) -> Options:
        definition, handlers, origin, *_ = self._recipe
        if not definition.task.modes() and not definition.watches:
            raise ArgumentError("The evaluator has nothing to measure. Give it a loss or a metric.")
        if tracing.is_tracing():
            raise TraceError("A loop compiles its own step, and cannot run inside jit or grad.")
        if options.resume and options.overwrite:
            raise ArgumentError("Choose resume=True to go on, or overwrite=True to start afresh.")
        has_folder = any(isinstance(handler, Checkpointing) for handler in handlers)
        if options.resume and not has_folder and origin is None:
            raise ArgumentError("resume=True needs a folder to resume from: .checkpoint(folder).")
        if options.weights is not None and origin is not None:
            raise ArgumentError(
                "Both from_state and weights say where to start. Drop one, or go on with other "
                "weights by from_state(state.replace(weights=weights))."
            )
        return options._replace(
            epochs=optional_count("number of epochs", options.epochs, 0),
            iterations=optional_count("number of iterations", options.iterations),
        )


def _loop(recipe: Recipe) -> Loop:
    loop = object.__new__(Loop)
    loop._recipe = recipe
    return loop


def _stream(recipe: Recipe, options: Options) -> Generator[State, None, None]:
    with contextlib.ExitStack() as resources:
        for state in Run(recipe, options, resources).by_epochs():
            yield view_of(state)


@habits.with_keyword_advice
def trainer(
    model: Model,
    loss: Any,
    optimizer: Any,
    seed: int = 0,
    dtype: DTypeLike = dtypes.float32,
    *,
    loss_weights: Mapping[str, float] | None = None,
) -> Loop:
    """A loop that trains `model` on batches `(x, y)` or `(x, y, sample_weight)`.

    `loss` is a name from `nn.losses` or a function of `(y_true, y_pred)`. For a model with several
    outputs it may be a dict by output, and the total is the sum weighted by `loss_weights`. `seed`
    fixes the first weights and the dropout. In float16 the loss is scaled dynamically.

    >>> model = nn.Input("x") >> nn.Dense(1)
    >>> x = np.linspace(-1, 1, 8).reshape(8, 1)
    >>> loop = train.trainer(model, "mean_squared_error", optim.sgd(0.5))
    >>> state = loop.run(data.batches((x, 3 * x), 4), epochs=30, progress=False)
    >>> round(state.weights.params["dense_0"]["kernel"].item(), 3)
    3.0
    """
    return _loop(
        Recipe(StepDefinition(Training(model, loss, loss_weights, optimizer, seed, dtype)))
    )


def evaluator(
    model: Model, loss: Any = None, *, loss_weights: Mapping[str, float] | None = None
) -> Loop:
    """A loop that measures `model` in inference mode: `run(batches, weights).metrics`.

    >>> model = nn.Input("x") >> nn.Activation("softmax")
    >>> x, y = np.array([[2.0, 0.0], [1.0, 0.0]]), np.array([0, 1])
    >>> loop = train.evaluator(model).metric("accuracy")
    >>> loop.run([(x, y)], model.init(x), progress=False).metrics
    {'accuracy': 0.5}
    """
    return _loop(Recipe(StepDefinition(Evaluation(model, loss, loss_weights))))
