"""The jobs' models and loops, written as a user of Ranvier would write them."""

from benchmarks.jobs import LEARNING_RATE, STEM, Job
from ranvier import nn, optim, train


def build_model(job: Job) -> nn.Model:
    """The job's classifier. It takes one input, `x`, and ends in a softmax."""
    features = _BODIES[job.kind](nn.Input("x"), job)
    model = features >> nn.Dense(job.classes, activation="softmax")
    return model.mixed_precision("bfloat16") if job.mixed else model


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


def _blocks(model: nn.Model, job: Job, depth: int) -> nn.Model:
    for width in job.widths:
        attention = nn.LayerNorm() >> nn.MultiHeadAttention(job.heads, causal=job.causal)
        feed_forward = (
            nn.LayerNorm() >> nn.Dense(width, activation=job.activation) >> nn.Dense(depth)
        )
        model = model >> nn.Residual(attention) >> nn.Residual(feed_forward)
    return model


def _encoder(model: nn.Model, job: Job) -> nn.Model:
    return _blocks(model, job, job.example[-1]) >> nn.GlobalAvgPool()


def _gpt(model: nn.Model, job: Job) -> nn.Model:
    model = model >> nn.Embedding(*job.table) >> nn.PositionEmbedding(job.example[0])
    return _blocks(model, job, job.table[1]) >> nn.LayerNorm()


def _normalized_conv(model: nn.Model, filters: int, size: int, stride: int) -> nn.Model:
    conv = nn.Conv(filters, size, strides=stride, padding=size // 2, use_bias=False)
    return model >> conv >> nn.BatchNorm()


def _relu(model: nn.Model) -> nn.Model:
    return model >> nn.Activation("relu")


def _resnet(model: nn.Model, job: Job) -> nn.Model:
    model = _relu(_normalized_conv(model, STEM, 3, 1))
    for before, width, stride in job.stages():
        branch = _normalized_conv(_relu(_normalized_conv(model, width, 3, stride)), width, 3, 1)
        shortcut = model if width == before else _normalized_conv(model, width, 1, stride)
        model = _relu(nn.Add()(branch, shortcut))
    return model >> nn.GlobalAvgPool()


def _mobilenet(model: nn.Model, job: Job) -> nn.Model:
    model = _relu(_normalized_conv(model, STEM, 3, 2))
    for _, width, stride in job.stages():
        depthwise = nn.DepthwiseConv(3, strides=stride, padding=1, use_bias=False)
        model = _relu(_normalized_conv(_relu(model >> depthwise >> nn.BatchNorm()), width, 1, 1))
    return model >> nn.GlobalAvgPool()


def _tabular(model: nn.Model, job: Job) -> nn.Model:
    for width in job.widths:
        model = _relu(model >> nn.Dense(width) >> nn.BatchNorm()) >> nn.Dropout(job.dropout)
    return model


def _bigru(model: nn.Model, job: Job) -> nn.Model:
    return model >> nn.Embedding(*job.table) >> nn.Bidirectional(nn.GRU(job.widths[0]))


def _recommender(model: nn.Model, job: Job) -> nn.Model:
    return _mlp(model >> nn.Embedding(*job.table) >> nn.Flatten(), job)


_BODIES = {
    "mlp": _mlp,
    "cnn": _cnn,
    "lstm": _lstm,
    "encoder": _encoder,
    "recommender": _recommender,
    "gpt": _gpt,
    "resnet": _resnet,
    "mobilenet": _mobilenet,
    "tabular": _tabular,
    "bigru": _bigru,
}
