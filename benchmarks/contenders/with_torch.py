"""PyTorch with its own layers, a fused optimizer where it has one, and channels-last images."""

import copy
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.jobs import LEARNING_RATE, STEM, Job

_ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid}


def prepare(job: Job, variant: str, device: str) -> Callable[[], float]:
    """Variants: `eager`, and `compile`, which needs a C++ compiler."""
    torch.manual_seed(0)
    where = {"cpu": "cpu", "gpu": "cuda"}[device]
    torch.backends.cudnn.allow_tf32 = False  # Full float32, which matrix products have already.
    torch.backends.cudnn.benchmark = True
    torch.sparse.check_sparse_tensor_invariants.disable()
    model = build_model(job).to(where)
    initial = copy.deepcopy(model.state_dict())
    batches = list(
        zip(*(torch.from_numpy(a).to(where) for a in job.stacked_batches()), strict=True)
    )

    def loss_of(x, y):
        with torch.autocast(where, torch.bfloat16, enabled=job.mixed):
            logits = model(x).flatten(0, -2)
            return nn.functional.cross_entropy(logits, y.flatten() if job.labels_tokens else y)

    if variant == "compile":
        loss_of = torch.compile(loss_of)

    def run() -> float:
        model.load_state_dict(initial)
        if job.optimizer == "adam":
            optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
        elif job.optimizer == "adagrad":
            optimizer = torch.optim.Adagrad(model.parameters(), LEARNING_RATE, 0, 0, 0.1)
        else:
            optimizer = torch.optim.RMSprop(model.parameters(), LEARNING_RATE, 0.9, foreach=True)
        total = torch.zeros((), device=where)
        for _ in range(job.epochs):
            for x, y in batches:
                optimizer.zero_grad()
                loss = loss_of(x, y)
                loss.backward()
                optimizer.step()
                total += loss.detach()
        return total.item() / (job.epochs * job.steps)

    return run


def build_model(job: Job) -> nn.Module:
    """The job's model, short of its softmax."""
    body = nn.Sequential(*_BODIES[job.kind](job))
    features = body.eval()(torch.from_numpy(job.example_batch())).shape[-1]
    return (
        body.append(nn.Linear(features, job.classes)).train().to(memory_format=torch.channels_last)
    )


class _Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _mlp(job, features=None):
    for before, width in zip((features or job.example[0], *job.widths), job.widths, strict=False):
        yield from (nn.Linear(before, width), _ACTIVATIONS[job.activation]())


def _cnn(job):
    # The data lies channels-last in memory already, so both permutations are views.
    yield _Apply(lambda x: x.permute(0, 3, 1, 2))
    for before, width in zip((job.example[-1], *job.widths), job.widths, strict=False):
        yield from (nn.Conv2d(before, width, 3), _ACTIVATIONS[job.activation](), nn.MaxPool2d(2))
    yield _Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1))


def _lstm(job):
    yield nn.LSTM(job.example[-1], job.widths[0], batch_first=True)
    yield _Apply(lambda result: result[1][0][0])


class _CausalLayer(nn.TransformerEncoderLayer):
    """PyTorch's layer takes `is_causal` only beside a whole mask, which this one does without."""

    def forward(self, x):
        attention = self.self_attn
        qkv = nn.functional.linear(self.norm1(x), attention.in_proj_weight, attention.in_proj_bias)
        heads = qkv.unflatten(-1, (3, attention.num_heads, -1)).transpose(1, 3).unbind(2)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + attention.out_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.linear2(self.activation(self.linear1(self.norm2(x))))


def _blocks(job, depth):
    layer = _CausalLayer if job.causal else nn.TransformerEncoderLayer
    for width in job.widths:
        yield layer(
            depth,
            job.heads,
            width,
            0.0,
            job.activation,
            batch_first=True,
            norm_first=True,
        )


def _encoder(job):
    yield from _blocks(job, job.example[-1])
    yield _Apply(lambda x: x.mean(1))


class _Positions(nn.Module):
    def __init__(self, length, depth):
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(length, depth))

    def forward(self, x):
        return x + self.table


def _gpt(job):
    depth = job.table[1]
    yield from (nn.Embedding(*job.table), _Positions(job.example[0], depth))
    yield from (*_blocks(job, depth), nn.LayerNorm(depth))


def _normalized_conv(before, filters, size, stride, groups=1):
    conv = nn.Conv2d(before, filters, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


class _BasicBlock(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()
        self.first = _normalized_conv(before, width, 3, stride)
        self.second = _normalized_conv(width, width, 3, 1)
        self.shortcut = (
            nn.Identity() if width == before else _normalized_conv(before, width, 1, stride)
        )

    def forward(self, x):
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def _resnet(job):
    yield _Apply(lambda x: x.permute(0, 3, 1, 2))
    yield from (_normalized_conv(job.example[-1], STEM, 3, 1), nn.ReLU(inplace=True))
    yield from (_BasicBlock(*stage) for stage in job.stages())
    yield from (nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _mobilenet(job):
    yield _Apply(lambda x: x.permute(0, 3, 1, 2))
    yield from (_normalized_conv(job.example[-1], STEM, 3, 2), nn.ReLU(inplace=True))
    for before, width, stride in job.stages():
        yield from (_normalized_conv(before, before, 3, stride, before), nn.ReLU(inplace=True))
        yield from (_normalized_conv(before, width, 1, 1), nn.ReLU(inplace=True))
    yield from (nn.AdaptiveAvgPool2d(1), nn.Flatten())


def _tabular(job):
    for before, width in zip((job.example[0], *job.widths), job.widths, strict=False):
        yield from (nn.Linear(before, width), nn.BatchNorm1d(width), nn.ReLU(inplace=True))
        yield nn.Dropout(job.dropout)


def _bigru(job):
    yield nn.Embedding(*job.table)
    yield nn.GRU(job.table[1], job.widths[0], batch_first=True, bidirectional=True)
    yield _Apply(lambda result: result[1].transpose(0, 1).flatten(1))


def _recommender(job):
    yield from (nn.Embedding(*job.table, sparse=True), nn.Flatten())
    yield from _mlp(job, job.example[0] * job.table[1])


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
