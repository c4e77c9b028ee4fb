"""Limits, stacks and ports, on whichever system this is."""

import socket
import sys
import threading

import pytest

from ranvier.system import confined, hardware, processes, sockets


def test_a_confined_script_has_this_processes_packages(tmp_path, monkeypatch):
    (tmp_path / "greeting.py").write_text("WORD = 'hello'")
    (tmp_path / "script.py").write_text("import greeting; print(greeting.WORD, input())")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    with confined.start(tmp_path / "script.py", 1 << 30) as process:
        assert process.communicate(b"there\n")[0].split() == [b"hello", b"there"]


def test_a_thread_knows_its_stack():
    sizes, before = [], threading.stack_size(3 << 20)
    try:
        thread = threading.Thread(target=lambda: sizes.append(processes.stack_size()))
        thread.start()
    finally:
        threading.stack_size(before)
    thread.join()
    assert 3 << 20 <= sizes[0] <= 16 << 20  # The C library may reuse a larger one.


def test_two_servers_cannot_share_a_port():
    with socket.socket() as first, socket.socket() as second:
        sockets.reserve_port(first)
        sockets.reserve_port(second)
        first.bind(("127.0.0.1", 0))
        first.listen()
        with pytest.raises(OSError):
            second.bind(first.getsockname())


def test_the_machine_has_cores_and_memory():
    assert 1 <= hardware.usable_cores() <= hardware.allowed_cores()
    assert 1 << 28 < hardware.memory_size() < 1 << 50
