"""`killed_loaders.py FOLDER` trains on PyTorch's loaders, each run in a process of its own.

For each way to seed them it prints a name and the digests of three runs: an unbroken one, and two
that were killed and resumed, in mid-epoch and at an epoch's end.
"""

import itertools
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import ranvier as rv
from ranvier import nn, optim, train
from tests.train.loops import digest, examples, quietly


class Augmented(Dataset):
    x, y = map(torch.as_tensor, examples(12))

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + torch.rand(4), self.y[index]


def die(_state):
    os.killpg(0, signal.SIGKILL)  # With the loader's workers.


def run(folder, own_generator, workers, kill_at):
    os.setpgid(0, 0)
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(1) if own_generator else None
    loader = DataLoader(Augmented(), 4, shuffle=True, generator=generator, num_workers=workers)
    model = nn.Input("x") >> nn.Dense(3, "softmax")
    loop = train.trainer(model, "categorical_cross_entropy", optim.sgd(0.1))
    loop = loop.validate(DataLoader(Augmented(), 12)).checkpoint(folder, every=2)
    if kill_at is not None:
        loop = loop.on(kill_at[0], die, once=kill_at[1])
    with rv.use_backend("numpy"):
        print(digest(quietly(loop, loader, epochs=3, resume=True)), end=" ", flush=True)


def in_a_new_process(*arguments):
    process = multiprocessing.get_context("fork").Process(target=run, args=arguments)
    process.start()
    process.join()
    return process.exitcode


if __name__ == "__main__":
    for case in itertools.product([False, True], [0, 1]):
        name = "generator={},workers={}".format(*case)
        print(name, end=" ", flush=True)
        for kill_at in (None, ("iteration_completed", 5), ("epoch_started", 3)):
            folder = Path(sys.argv[1], name, str(kill_at))
            if kill_at is not None:
                assert in_a_new_process(folder, *case, kill_at) == -signal.SIGKILL
            assert in_a_new_process(folder, *case, None) == 0
        print()
