"""Fine-tuning all-MiniLM-L6-v2 as a classifier of texts of unequal length, beside transformers.

`first_run` is an epoch that starts from an empty cache, and `run` is the same again. Both make
their batches, from texts of like length. The peak covers loading too. The model is downloaded once.
"""

import math
from collections.abc import Callable
from pydoc_data.topics import topics

import numpy as np

from benchmarks.worker import Figures, best_seconds, peak_memory, seconds

NAME = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLES, MOST_TOKENS, BATCH, CLASSES, RATE, RANK = 512, 128, 16, 4, 5e-5, 8


def measure(contender: str, budget: float, lora: bool = False) -> Figures:
    """The figures of "ranvier-native" or "torch-eager", training all or adapters and a head."""
    prepare = _with_ranvier if contender == "ranvier-native" else _with_torch
    train = prepare(*paragraphs(), lora)

    def run() -> None:
        if not math.isfinite(loss := train()):
            raise ArithmeticError(f"Training ended with a loss of {loss}.")

    figures = {"first_run_s": seconds(run), "run_s": best_seconds(run, budget)}
    return figures | {"peak_bytes": peak_memory()}


def paragraphs() -> tuple[list[str], np.ndarray]:
    """Paragraphs of Python's language reference, each labelled by the number of its topic."""
    labels = {
        " ".join(text.split()): number % CLASSES
        for number, topic in enumerate(topics.values())
        for text in topic.split("\n\n")
        if len(text.split()) >= 8
    }
    texts = np.random.default_rng(0).choice(np.array([*labels], object), EXAMPLES, False).tolist()
    return texts, np.array([labels[text] for text in texts])


def _with_ranvier(texts: list[str], labels: np.ndarray, lora: bool) -> Callable[[], float]:
    from functools import partial

    from ranvier import data, nn, optim, pretrained, train

    base = pretrained.load(NAME, labels=list(map(str, range(CLASSES))))
    ids = [each[:MOST_TOKENS] for each in base.tokenize(texts, truncate=True)]
    model, weights = base.model, base.weights
    if lora:
        model, weights = nn.lora(model, weights, RANK)
        weights = weights.unfreeze("head")
    loss = partial(nn.losses.categorical_cross_entropy, from_logits=True)
    loop = train.trainer(model, loss, optim.adamw(RATE))

    def run() -> float:
        batches = data.batches((ids, labels), BATCH, shuffle=True)
        return loop.run(batches, weights, progress=False).metrics["loss"]

    return run


def _with_torch(texts: list[str], labels: np.ndarray, lora: bool) -> Callable[[], float]:
    """Sorted by length and padded to the longest of each batch, with fused AdamW."""
    import torch
    import transformers

    class Adapted(torch.nn.Module):
        def __init__(self, base: torch.nn.Linear) -> None:
            super().__init__()
            self.base = base
            self.down = torch.nn.Linear(base.in_features, RANK, bias=False)
            self.up = torch.nn.Linear(RANK, base.out_features, bias=False)
            torch.nn.init.zeros_(self.up.weight)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.base(x) + self.up(self.down(x))

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        NAME, num_labels=CLASSES
    ).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = [torch.tensor(each[:MOST_TOKENS]) for each in tokenizer(texts)["input_ids"]]
    if lora:
        model.bert.requires_grad_(False)
        for attention in (layer.attention.self for layer in model.bert.encoder.layer):
            attention.query, attention.value = Adapted(attention.query), Adapted(attention.value)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, fused=True)

    def run() -> float:
        lengths, targets = torch.tensor(list(map(len, ids))), torch.from_numpy(labels)
        batches = torch.argsort(lengths + torch.rand(len(ids))).split(BATCH)
        for rows in (batches[number] for number in torch.randperm(len(batches))):
            x = torch.nn.utils.rnn.pad_sequence([ids[i] for i in rows.tolist()], True)
            mask = torch.arange(x.shape[1]) < lengths[rows, None]
            optimizer.zero_grad()
            loss = model(x, attention_mask=mask, labels=targets[rows]).loss
            loss.backward()
            optimizer.step()
        return loss.item()

    return run
