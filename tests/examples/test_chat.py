"""The chat in the terminal, with a stand-in for the model."""

import io

import ranvier as rv
from examples import chat


class Parrot:
    def stream(self, messages, *_, **__):
        if messages[-1]["content"] == "too long":
            raise rv.ArgumentError("Past the context.")
        return [f"{len(messages)} ", messages[-1]["content"]]


def test_the_chat_remembers_and_prints_only_text(run, monkeypatch):
    monkeypatch.setattr(chat.pretrained, "load", lambda name: Parrot())
    monkeypatch.setattr("sys.stdin", io.StringIO("é\n\x1b[2J\x9b\ntoo long\nagain\n"))
    wanted = ["> 1 é", r"> 3 \x1b[2J\x9b", "> Past the context. The chat starts anew.", "> 1 again"]
    assert run(chat).splitlines() == [*wanted, "> "]
