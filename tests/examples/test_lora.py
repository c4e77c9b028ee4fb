"""The LoRA example, on a part of its data. It downloads all-MiniLM-L6-v2."""

import itertools
from pathlib import Path

import ranvier as rv
from examples import lora


def test_it_learns_with_checkpoints_of_only_what_trains(run, monkeypatch):
    monkeypatch.setattr(lora, "MODULES", {"mail": "mailbox", "networks": "ipaddress"})
    some = dict(itertools.islice(lora.labelled_lines().items(), 0, None, 4))
    monkeypatch.setattr(lora, "labelled_lines", lambda: some)
    with rv.use_backend("numpy"):  # So few steps are done before they could compile.
        output = run(lora, epochs=2)
    assert output.figure("Held-out accuracy") > output.figure("Share of the commonest subject") + 20
    frozen, checkpoint = sorted(Path("runs/lora").glob("*.safetensors"))
    assert checkpoint.stat().st_size < frozen.stat().st_size / 30
