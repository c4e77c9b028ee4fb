"""A user's function whose arguments are named in PyTorch's order gets what the names ask for."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn, train

TRUE, PRED = np.array([3.0, 5.0], np.float32), np.array([[1.0], [1.0]], np.float32)


class Shortfall(nn.Metric):
    def init(self):
        return 0.0

    def update(self, state, preds, target):
        return state + rv.sum(target - preds)

    def result(self, state):
        return state


@pytest.mark.parametrize(
    "function",
    [
        lambda pred, target: rv.mean(target - pred),
        lambda recon_x, x: x - recon_x,
        lambda pred, mask: mask - pred,
        lambda x, x_hat: x - x_hat,
        lambda y_hat, y: y - y_hat,
        lambda logits, labels, sample_weight=None: rv.mean(labels - logits),
        lambda y_pred, y_true: rv.mean(y_true - y_pred),
        lambda y_true, y_pred: rv.mean(y_true - y_pred),
        lambda a, b: rv.mean(a - b),
        lambda *both: rv.mean(both[0] - both[1]),
    ],
)
@pytest.mark.parametrize("weights", [(), (np.ones(2, np.float32),)])
def test_a_loss_and_a_metric(function, weights):
    model = nn.Input("x") >> nn.Activation("relu")
    loop = train.evaluator(model, function).metric(function, name="again")
    with rv.use_backend("numpy"):
        state = loop.run([(PRED, TRUE, *weights)], model.init(PRED), progress=False)
    assert state.metrics == {"loss": 3, "again": 3}


def test_a_metric_class():
    assert Shortfall()(TRUE, PRED) == 6
    assert Shortfall()(TRUE, PRED, np.array([0.0, 1.0])) == 4
