"""The jobs' models and loops, written as a user of Ranvier would write them."""

from benchmarks.jobs import LEARNING_RATE, Job
from ranvier import nn, optim, train


def build_model(job: Job) -> nn.Model:
    """The job's classifier. It takes one input, `x`, and ends in a softmax."""
    features = _BODIES[job.kind](nn.Input("x"), job)
    return features >> nn.Dense(job.classes, activation="softmax")


def build_trainer(job: Job) -> train.Loop:
    """A loop that trains the job's model with the job's optimizer."""
    optimizer = getattr(optim, job.optimizer)(LEARNING_RATE)
    return train.trainer(build_model(job), "categorical_cross_entropy", optimizer)


def _mlp(model: nn.Model, job: Job) -> nn.Model:
    for width in job.widths:
        model = model >> nn.Dense(width, activation=job.activation)
    return model


def _cnn(model: nn.Model, job: Job) -> nn.Model:
    for width in job.widths:
        model = model >> nn.Conv(width, 3, activation=job.activation) >> nn.MaxPool(2)
    return model >> nn.Flatten()


def _lstm(model: nn.Model, job: Job) -> nn.Model:
    return model >> nn.LSTM(job.widths[0])


def _encoder(model: nn.Model, job: Job) -> nn.Model:
    for width in job.widths:
        attention = nn.LayerNorm() >> nn.MultiHeadAttention(job.heads, causal=job.causal)
        feed_forward = (
            nn.LayerNorm()
            >> nn.Dense(width, activation=job.activation)
            >> nn.Dense(job.example[-1])
        )
        model = model >> nn.Residual(attention) >> nn.Residual(feed_forward)
    return model >> nn.GlobalAvgPool()


def _recommender(model: nn.Model, job: Job) -> nn.Model:
    return _mlp(model >> nn.Embedding(*job.table) >> nn.Flatten(), job)


_BODIES = {
    "mlp": _mlp,
    "cnn": _cnn,
    "lstm": _lstm,
    "encoder": _encoder,
    "recommender": _recommender,
}
