"""A run that ends before its first update says so, unless it is a piece of a longer one."""

import numpy as np
import pytest

import ranvier as rv
from ranvier import nn, optim, train
from tests.train.loops import bits, quietly

pytestmark = pytest.mark.usefixtures("on_numpy")

MODEL = nn.Input("x") >> nn.Dense(1)
BATCH = np.ones((2, 3), np.float32), np.full((2, 1), 100, np.float32)
GATHERING = optim.MultiSteps(optim.sgd(0.01), 4)


def trainer(optimizer=GATHERING, dtype=rv.float32):
    return train.trainer(MODEL, "mean_squared_error", optimizer, dtype=dtype)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "cause"),
    [
        (GATHERING, rv.float32, "MultiSteps"),
        (optim.chain(optim.clip(1.0), GATHERING), rv.float32, "MultiSteps"),
        (optim.MultiSteps(GATHERING, 2), rv.float32, "MultiSteps"),
        (optim.sgd(0.01), rv.float16, "overflowed float16"),
    ],
)
def test_a_run_with_no_update_is_an_error(optimizer, dtype, cause):
    loop = trainer(optimizer, dtype)
    with pytest.raises(rv.Error, match=f"before its first update.*{cause}") as caught:
        quietly(loop, [BATCH] * 3)
    assert caught.value.state.step == 3
    assert quietly(loop.keep_going(), [BATCH] * 3).step == 3
    assert quietly(loop, [BATCH] * 3, epochs=5).step == 15


def test_short_pieces_add_up_to_the_whole_run(tmp_path, capsys):
    whole = bits(quietly(trainer(), [BATCH], epochs=5).carry)
    assert bits(list(trainer().stream([BATCH], epochs=5, progress=False))[-1].carry) == whole
    saving = trainer().checkpoint(tmp_path)
    state = saving.run([BATCH])
    assert "no update yet" in capsys.readouterr().err
    for epochs in range(2, 6):
        state = quietly(trainer().from_state(state), [BATCH], epochs=epochs)
        resumed = quietly(saving, [BATCH], epochs=epochs, resume=True)
    assert bits(state.carry) == bits(resumed.carry) == whole
