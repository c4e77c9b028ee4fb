"""What guards a server, and the command that runs one."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import ranvier as rv
from ranvier import nn, serving
from ranvier.cli import main
from ranvier.serving import limits
from ranvier.serving.models.tensors import Tensors
from tests.serving.servers import Client, running, tensor, until
from tests.systems import STOPPABLE, ask_to_stop

X = np.ones((1, 3), np.float32)
MODEL = nn.Input("x") >> nn.Dense(2)
PAIR = MODEL, MODEL.init(X)
INFER, ASK = "/v2/models/m/infer", {"inputs": [tensor("x", X)]}


@pytest.fixture(autouse=True, scope="module")
def _interpreted():
    with rv.use_backend("numpy"):
        yield


@pytest.fixture(scope="module")
def client(_interpreted):
    with running(PAIR) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "example.invalid"}, 403),
        ({"Host": "localhost.example.invalid"}, 403),
        ({"Host": "127.0.0.1@example.invalid"}, 403),
        ({"Origin": "https://example.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Content-Encoding": "gzip"}, 415),
        ({"Inference-Header-Content-Length": "9"}, 400),
        ({"Content-Length": str(limits.BYTES + 1)}, 413),
    ],
)
def test_headers(client, headers, status):
    assert client.ask(INFER, ASK, headers).status == status


@pytest.mark.parametrize(
    "body", ["", "{", "[]", "[" * 100_000, b"\xff", '{"inputs": [3]}'], ids=len
)
def test_bodies_that_are_no_request(client, body):
    assert client.ask(INFER, body).status == 400


def test_a_body_of_no_stated_length_has_the_same_limit(client, monkeypatch):
    monkeypatch.setattr(limits, "BYTES", 100)
    assert client.ask(INFER, iter([b" " * 60] * 2)).status == 413


def test_a_key_guards_all_but_health(monkeypatch):
    monkeypatch.setenv("RANVIER_API_KEY", "sesame\n")
    with running(PAIR) as client:
        for path in ("/v1/models", "/v2/models/m", "/metrics", "/other"):
            assert client.ask(path).status == 401
        assert client.ask("/v2/health/ready").status == 200
        assert client.ask("/v2", headers={"Authorization": "Bearer é"}).status == 401
        right = {"Authorization": "bearer sesame"}
        assert client.ask(INFER, ASK, right).status == 200
        assert client.ask(INFER, ASK, right | {"Host": "example.invalid"}).status == 403
        with client.openai("sesam") as official, pytest.raises(openai.AuthenticationError):
            official.models.list()
    with running(PAIR, public=True) as client:
        assert client.ask(INFER, ASK, right | {"Host": "example.invalid"}).status == 200


def test_without_a_key_another_asgi_server_cannot_expose_it():
    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": "/v2", "headers": [(b"host", b"localhost")]}
    sent, application = [], serving.app(PAIR)
    asyncio.run(application(scope | {"server": ("192.0.2.1", 80)}, None, send))  # No socket.
    assert sent[0]["status"] == 403


def test_a_full_queue_is_a_429_and_a_client_that_leaves_frees_its_place(client, monkeypatch):
    def held(self, kind, rows, original=Tensors._run):
        entered.set()
        assert go.wait(60)
        return original(self, kind, rows)

    entered, go = threading.Event(), threading.Event()
    monkeypatch.setattr(Tensors, "_run", held)
    monkeypatch.setattr(limits, "REQUESTS", 2)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(client.ask, INFER, ASK)
        assert entered.wait(60)
        with client.opened(INFER, ASK):
            until(lambda: client.metric("ranvier_queue_length") == 1)
            refused = client.ask(INFER, ASK)
        until(lambda: client.metric("ranvier_queue_length") == 0)
        second = pool.submit(client.ask, INFER, ASK)
        until(lambda: client.metric("ranvier_queue_length") == 1)
        go.set()
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    assert (first.result().status, second.result().status) == (200, 200)


def test_stalled_clients_hold_up_nobody_and_are_dropped(monkeypatch):
    monkeypatch.setattr(limits, "PATIENCE_SECONDS", 0.2)
    wide = nn.Input("x", (3,)) >> nn.Lambda(lambda x: rv.tile(x / 7, (1, 150_000)))
    ended = 'ranvier_requests_total{route="/v2/models/{name}/infer",status="200"}'
    with (
        running((wide, wide.init(X))) as client,
        socket.create_connection(("127.0.0.1", client.port), 60) as silent,
        client.opened(INFER, ASK, length=9999) as slow,
        client.opened(INFER, ASK) as deaf,
    ):
        silent.sendall(b"POST / HT")
        assert b" 408 " in slow.recv(999)
        assert silent.recv(1) == b""
        until(lambda: client.metric(ended) == 1)
        with deaf.makefile("rb") as file:
            assert not file.read().endswith(b"}")


def test_at_the_limit_of_connections_the_oldest_stalled_one_gives_way(monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    with (
        running(PAIR) as client,
        socket.create_connection(("127.0.0.1", client.port), 10) as oldest,
        client.opened(INFER, ASK, length=9999),
    ):
        assert client.ask(INFER, ASK).status == 200
        assert oldest.recv(1) == b""


def test_large_bodies_share_a_room_that_small_ones_do_not_need(monkeypatch):
    monkeypatch.setattr(limits, "BYTES_IN_ALL", 150_000)
    large = json.dumps(ASK) + " " * 100_000
    with running(PAIR) as client:
        with client.opened(INFER, "a" * 100_000, length=200_000):
            until(lambda: client.ask(INFER, large).status == 429)
            assert client.ask(INFER, ASK).status == 200
        until(lambda: client.ask(INFER, large).status == 200)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--host", "0.0.0.0"], "needs a key"),
        (["--port", "70000"], "0 to 65535"),
        (["--shape", "28,28"], "x=-1,28,28,1"),
        (["--port", "0"], "no file"),
    ],
)
def test_the_command_refuses(arguments, words, capsys):
    assert main(["serve", "absent.safetensors", *arguments]) == 1
    assert words in capsys.readouterr().err


def test_sigterm_drains_the_command_and_its_log_holds_no_secret(tmp_path):
    nn.save(tmp_path / "small.safetensors", *PAIR)
    command = [sys.executable, "-m", "ranvier", "serve", tmp_path / "small.safetensors", "--port=0"]
    environment = os.environ | {"RANVIER_BACKEND": "numpy"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **STOPPABLE}
    with subprocess.Popen([*command, "--shape", "x=-1,3"], env=environment, **pipes) as process:
        try:
            ready = next(line for line in process.stdout if line.startswith("Ready"))
            client = Client(int(ready.rpartition("http://127.0.0.1:")[2]), "small")
            length = len(json.dumps(ASK)) + 1
            with client.opened("/v2/models/small/infer?key=secret", ASK, length) as link:
                assert client.ask("/v2/health/ready").status == 200
                ask_to_stop(process)
                until(lambda: not _is_listening(client.port))
                link.sendall(b" ")
                assert b" 200 " in link.recv(999)
            assert process.wait(60) == 0
            assert "secret" not in process.stdout.read()
        finally:
            process.kill()


def _is_listening(port):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", port)) == 0
