"""A real server on loopback, in a thread of the test's process."""

import contextlib
import http.client
import json
import socket
import threading
import time
from typing import NamedTuple

import numpy as np
import openai

from ranvier import serving
from ranvier.serving.web import server

DATATYPES = {"FP32": "f4", "FP64": "f8", "INT64": "i8", "INT32": "i4", "UINT8": "u1", "BOOL": "?"}


class Answer(NamedTuple):
    status: int
    body: object
    headers: dict

    @property
    def error(self):
        error = self.body["error"]
        return error if isinstance(error, str) else error["message"]


class Client:
    def __init__(self, port, name):
        self.port, self.name = port, name

    def ask(self, path, body=None, headers=None, method=None):
        data = json.dumps(body) if isinstance(body, dict | list) else body
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as link:
            link.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            answer = link.getresponse()
            text = answer.read().decode()
        is_json = answer.headers["content-type"] == "application/json"
        return Answer(answer.status, json.loads(text) if is_json else text, answer.headers)

    def send(self, inputs, **fields):
        """The answer to arrays, or to tensors in the protocol's own words."""
        tensors = [tensor(name, x) for name, x in inputs.items()]
        return self.ask(f"/v2/models/{self.name}/infer", {"inputs": tensors, **fields})

    def infer(self, inputs, **fields):
        answer = self.send(inputs, **fields)
        assert answer.status == 200, answer.body
        return {
            y["name"]: np.array(y["data"], DATATYPES.get(y["datatype"], object)).reshape(y["shape"])
            for y in answer.body["outputs"]
        }

    def ports(self, side):
        described = self.ask(f"/v2/models/{self.name}").body[side]
        return {port["name"]: (port["datatype"], port["shape"]) for port in described}

    def metric(self, name):
        lines = self.ask("/metrics").body.splitlines()
        return next((float(x.split()[-1]) for x in lines if x.startswith(name + " ")), 0)

    def openai(self, key="none"):
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, max_retries=0
        )

    def opened(self, path, body, length=None):
        """A socket on which a request has been sent, and nothing read."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}"
        link = socket.create_connection(("127.0.0.1", self.port), 60)
        link.sendall(head.encode() + b"\r\n\r\n" + data)
        return link


def tensor(name, x):
    if isinstance(x, dict):
        return {"name": name, **x}
    x = np.asarray(x)
    datatype = next((key for key, code in DATATYPES.items() if x.dtype == code), "BYTES")
    return {"name": name, "shape": x.shape, "datatype": datatype, "data": x.ravel().tolist()}


@contextlib.contextmanager
def running(model, name="m", **options):
    made = server.server(serving.app(model, name=name, **options))
    with server.bound("127.0.0.1", 0) as link:
        server.listen(link)
        client = Client(link.getsockname()[1], name)
        thread = threading.Thread(target=made.run, args=[[link]])
        thread.start()
        try:
            yield client
        finally:
            made.should_exit = True
            thread.join()


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.005)
    raise AssertionError("It never happened.")
