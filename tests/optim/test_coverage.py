"""A trainer refuses an optimizer that would go uphill."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import data, nn, optim, train


@pytest.mark.parametrize(
    "optimizer",
    [optim.scale_by_adam(), optim.MultiSteps(optim.chain(optim.clip(1.0), optim.trace(0.9)), 2)],
)
def test_transforms_with_no_rate_are_no_optimizer(optimizer):
    loop = train.trainer(nn.Input("x") >> nn.Dense(1), "mean_squared_error", optimizer)
    with pytest.raises(rv.Error, match="no learning rate"):
        loop.run(data.batches((np.ones((2, 1)), np.ones(2)), 2), progress=False)
