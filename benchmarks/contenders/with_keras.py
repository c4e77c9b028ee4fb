"""Keras's `fit` on its JAX backend, for the dense jobs."""

from collections.abc import Callable

import keras

from benchmarks.jobs import LEARNING_RATE, Job


def prepare(job: Job, variant: str, device: str) -> Callable[[], float]:
    """The one variant, `fit`, runs a whole epoch between callbacks, on JAX's default device."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(job.example),
            *(keras.layers.Dense(width, job.activation) for width in job.widths),
            keras.layers.Dense(job.classes, "softmax"),
        ]
    )
    optimizer = {"adam": keras.optimizers.Adam, "rmsprop": keras.optimizers.RMSprop}[job.optimizer]
    model.compile(
        optimizer(LEARNING_RATE), "categorical_crossentropy", steps_per_execution=job.steps
    )
    initial = model.get_weights()
    x, y = job.data()

    def run() -> float:
        model.set_weights(initial)
        fitted = model.fit(x, y, job.batch, job.epochs, verbose=0, shuffle=False)
        return fitted.history["loss"][-1]

    return run
