"""Progress, logs and plots."""

import csv
import io
import struct
import sys
import types

import pytest
from tensorboardX.proto.event_pb2 import Event

import ranvier as rv
from ranvier import train
from tests.train.loops import COUNTER, Crash, quietly, raising


def adding(name):
    return lambda state: state.replace(metrics={**state.metrics, name: 1 / 3})


def test_without_a_terminal_each_epoch_is_a_plain_line(capsys):
    COUNTER.validate([4]).run([1, 2], epochs=2)
    assert capsys.readouterr() == (
        "epoch 1/2  loss 1.5  validation_loss 4\nepoch 2/2  loss 1.5  validation_loss 4\n",
        "",
    )
    quietly(COUNTER, [1])
    assert capsys.readouterr() == ("", "")


def test_lines_keep_their_place_among_a_handlers_own(capsys):
    COUNTER.on("epoch_started", lambda _: print("mine")).run([1], epochs=2)
    assert capsys.readouterr().out == "mine\nepoch 1/2  loss 1\nmine\nepoch 2/2  loss 1\n"


def test_lines_are_written_before_an_error_or_a_yield(capsys):
    with pytest.raises(Crash):
        COUNTER.on("epoch_started", raising(Crash), once=2).run([1], epochs=2)
    assert capsys.readouterr().out == "epoch 1/2  loss 1\n"
    next(COUNTER.stream([1], epochs=None))
    assert capsys.readouterr().out == "epoch 1  loss 1\n"


def test_a_long_epoch_reports_as_it_goes(capsys, monkeypatch):
    monkeypatch.setattr("ranvier.train.handlers.progress._SECONDS_BETWEEN_DRAWS", 0)
    monkeypatch.setattr("ranvier.train.handlers.progress._SECONDS_BETWEEN_PLAIN_LINES", 0)
    COUNTER.run([1, 2])
    assert capsys.readouterr().out.startswith("epoch 1/1  step 1  loss 1\n")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("batches", [[1, 2], lambda epoch: [1, 2]])
def test_a_terminal_gets_a_bar_in_which_names_stay_text(monkeypatch, batches):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr("ranvier.train.handlers.progress._SECONDS_BETWEEN_DRAWS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    COUNTER.on("epoch_completed", adding("[/b]{x}\x1b[2J")).run(batches, epochs=2)
    text = terminal.getvalue()
    assert sys.stdout is terminal
    for part in ("epoch 2/2  step 3", " 75%", "0:00:00", "epoch 2/2  loss 1.5  [/b]{x}\\x1b[2J"):
        assert part in text
    assert "\x1b[2J" not in text


def crash_and_resume(loop, folder):
    """Three epochs, of which the second is logged and then lost with its checkpoint."""
    loop = loop.checkpoint(folder)
    with pytest.raises(Crash):
        quietly(loop.on("epoch_started", raising(Crash), once=3), lambda e: [e], epochs=3)
    max(folder.glob("*.safetensors")).unlink()
    return quietly(loop, lambda epoch: [epoch], epochs=3, resume=True)


def test_a_csv_log_has_each_epoch_once_and_no_formulas(tmp_path):
    path = tmp_path / "logs" / "log.csv"
    loop = COUNTER.log_csv(path).on("epoch_completed", adding('=cmd,"é"'), every=2)
    crash_and_resume(loop, tmp_path)
    with path.open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["epoch", "loss", '\'=cmd,"é"'],
            ["1", "0.0", ""],
            ["2", "1.0", repr(1 / 3)],
            ["3", "2.0", ""],
        ]


def test_a_log_that_is_asked_for_twice_has_each_epoch_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop = COUNTER.log_csv("a.csv").log_csv(tmp_path / "a.csv").log_csv("b.csv")
    loop.run([1], epochs=2, progress=False)
    for name in ("a.csv", "b.csv"):
        assert [line[0] for line in (tmp_path / name).read_text().splitlines()] == ["e", "1", "2"]


def test_a_metric_called_epoch_has_a_column_of_its_own(tmp_path):
    quietly(COUNTER.log_csv(tmp_path / "log.csv").on("epoch_completed", adding("epoch")), [1])
    assert (tmp_path / "log.csv").read_text().startswith("epoch,loss,epoch (metric)\n")


def test_a_tensorboard_log_has_each_epoch_once(tmp_path):
    crash_and_resume(COUNTER.log_tensorboard(tmp_path / "board"), tmp_path)
    (path,) = (tmp_path / "board").glob("*tfevents*")
    content, points = path.read_bytes(), []
    while content:  # A record is its length, a checksum, the event and another checksum.
        (length,) = struct.unpack("<Q", content[:8])
        event = Event.FromString(content[12 : 12 + length])
        points += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
        content = content[16 + length :]
    assert points == [(1, "loss", 0), (2, "loss", 1), (3, "loss", 2)]


def test_a_log_that_cannot_be_written_fails_before_any_step(tmp_path):
    with pytest.raises(rv.Error, match="Cannot write the log"):
        quietly(COUNTER.log_csv(tmp_path).on("started", pytest.fail), [1])


def test_a_plot_pairs_validation_with_training():
    history = [{"loss": 2, "validation_loss": 3}, {"loss": 1, "_$\\bad$": 5}]
    figure = train.plot(history)
    drawn = {a.get_title(): [line.get_xydata().tolist() for line in a.lines] for a in figure.axes}
    assert drawn == {"loss": [[[1, 2], [2, 1]], [[1, 3]]], "_$\\bad$": [[[2, 5]]]}
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(rv.Error, match="nothing to plot"):
        train.plot([])


def test_a_live_plot_updates_one_output_and_ends_up_to_date(monkeypatch):
    shown = []

    class DisplayHandle:
        def display(self, bundle, raw):
            shown.append(("display", bundle["image/png"]))

        def update(self, bundle, raw):
            shown.append(("update", bundle["image/png"]))

    notebook = types.SimpleNamespace(DisplayHandle=DisplayHandle)
    monkeypatch.setitem(sys.modules, "IPython.display", notebook)
    monkeypatch.setattr("ranvier.train.handlers.plotting._PAUSE_PER_DRAW", 1e6)
    state = quietly(COUNTER.live_plot(), [1], epochs=5)
    assert [action for action, _ in shown] == ["display", "update"]
    assert shown[-1][1] == train.plot(state.history)._repr_png_()


@pytest.mark.parametrize(
    ("module", "use", "message"),
    [
        ("matplotlib.figure", lambda: train.plot([]), r"ranvier\[plot\]"),
        ("tensorboardX.summary", lambda: COUNTER.log_tensorboard("x").run([1]), "tensorboard"),
        ("IPython.display", lambda: COUNTER.live_plot().run([1]), "needs a notebook"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, module, use, message):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(rv.Error, match=message):
        use()
