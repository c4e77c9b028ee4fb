"""`ranvier serve` under load, on loopback: its throughput, and a soak that ends in SIGTERM.

    python -m benchmarks.serving throughput
    python -m benchmarks.serving soak --seconds 600

The clients run on the server's cores, so they speak just enough HTTP to cost little.
"""

import asyncio
import base64
import collections
import contextlib
import json
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
from cyclopts import App

from ranvier import pretrained

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_REQUIRED = 0.8
_MOST_CONNECTIONS = 900
_KEPT_SECONDS = 2
_WORDS = (  # noqa: SIM905
    "the a of and to in river signal node fast slow brain nerve travels between gaps along fibre "
    "water city night market report price growth winter children music engine paper light"
).split()

app = App(name="python -m benchmarks.serving", result_action="return_value")


@app.command
def throughput(
    clients: int = 32, texts: int = 1024, each: tuple[int, ...] = (1, 8), rounds: int = 3
) -> int:
    """Compare clients that send `each` texts at a time with one `embed` call on all the texts."""
    encoder, sample = pretrained.load(_MODEL), _texts(texts)
    expected, direct, served = encoder.embed(sample), [], {size: [] for size in each}
    with _server() as (_, port):
        for _ in range(rounds):
            start = time.perf_counter()
            encoder.embed(sample)
            direct.append(time.perf_counter() - start)
            for size, times in served.items():
                parts = [sample[start : start + size] for start in range(0, texts, size)]
                seconds, bodies = asyncio.run(_closed_loop(port, parts, clients))
                times.append(seconds)
                if np.concatenate(list(map(_rows, bodies))).tobytes() != expected.tobytes():
                    raise AssertionError("An answer differs from the direct call's.")
    print(f"One embed call: {texts / min(direct):.0f} texts a second")
    ratios = {size: min(direct) / min(times) for size, times in served.items()}
    for size, ratio in ratios.items():
        print(f"{clients} clients, {size} to a request: {ratio:.2f} of that, with equal bits")
    print(f"Required: {_REQUIRED}")
    return int(min(ratios.values()) < _REQUIRED)


@app.command
def soak(seconds: float = 600, overload: float = 2) -> int:
    """Offer `overload` times the server's capacity, and send SIGTERM under that load."""
    sample = _texts(256)
    expected = pretrained.load(_MODEL).embed(sample)
    with _server() as (process, port):
        parts = [[text] for text in sample]
        capacity = len(sample) / min(asyncio.run(_closed_loop(port, parts, 32))[0] for _ in "123")
        print(f"Capacity: {capacity:.0f} requests a second", flush=True)
        load = _OpenLoop(port, sample, expected)
        asyncio.run(load.run(overload * capacity, seconds, process))
        status = process.wait(60)
    print("Resident MiB, by tenths:", *(f"{size / 2**20:.0f}" for size in load.memory))
    print(f"Shapes traced under load: {load.traces[-1] - load.traces[0]:.0f}")
    print(f"Waiting at SIGTERM: {load.pending_at_signal}. Exit status: {status}")
    for fate, count in sorted(load.fates.items()):
        print(f"{fate}: {count}")
    # The first tenth fills the queue.
    is_flat = max(load.memory[1:]) <= 1.05 * load.memory[1]
    return int(bool(status) or not is_flat or not set(load.fates) <= {"answered", "refused"})


class _OpenLoop:
    """Requests that come at a fixed rate, and what became of each."""

    def __init__(self, port: int, texts: list[str], expected: np.ndarray) -> None:
        self._port, self._expected = port, expected
        self._requests = [_request([text]) for text in texts]
        self._idle: list[tuple[float, asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._pending: set[asyncio.Task[None]] = set()
        self.fates = collections.Counter[str]()
        self.memory: list[float] = []
        self.traces: list[float] = []
        self.pending_at_signal = 0

    async def run(self, rate: float, seconds: float, process: subprocess.Popen[str]) -> None:
        start, count = time.perf_counter(), int(rate * seconds)
        for number in range(count):
            await asyncio.sleep(start + number / rate - time.perf_counter())
            if len(self._pending) >= _MOST_CONNECTIONS:
                await asyncio.wait(self._pending, return_when=asyncio.FIRST_COMPLETED)
            task = asyncio.create_task(self._ask(number % len(self._requests)))
            self._pending.add(task)
            task.add_done_callback(self._pending.discard)
            if number in {0, *(tenth * count // 10 - 1 for tenth in range(1, 11))}:
                # The last of these also shows that the server has read all that was sent.
                await self._read_metrics()
        print(f"Offered: {count / (time.perf_counter() - start):.0f} requests a second")
        self.pending_at_signal = len(self._pending)
        process.send_signal(signal.SIGTERM)
        if self._pending:
            self.fates += {"unanswered": len((await asyncio.wait(self._pending, timeout=120))[1])}

    async def _ask(self, index: int) -> None:
        try:
            status, body = await self._send(self._requests[index])
        except (OSError, asyncio.IncompleteReadError):
            self.fates["unanswered"] += 1
            return
        if status == 200:
            is_equal = _rows(body).tobytes() == self._expected[index].tobytes()
            self.fates["answered" if is_equal else "wrong"] += 1
        else:
            self.fates["refused" if status == 429 else f"status {status}"] += 1

    async def _send(self, request: bytes) -> tuple[int, bytes]:
        # As any client must, it gives up an idle connection well before the server would.
        while self._idle and self._idle[0][0] < time.monotonic() - _KEPT_SECONDS:
            self._idle.pop(0)[2].close()
        link = self._idle.pop()[1:] if self._idle else await _connect(self._port)
        answer = await _exchange(*link, request)
        self._idle.append((time.monotonic(), *link))
        return answer

    async def _read_metrics(self) -> None:
        _, page = await self._send(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        figures = dict(line.rsplit(" ", 1) for line in page.decode().splitlines())
        self.memory.append(float(figures["process_resident_memory_bytes"]))
        self.traces.append(float(figures["ranvier_traces_total"]))


def _texts(count: int) -> list[str]:
    """Sentences of 4 to 60 words, most of them short."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3, 0.5, count).clip(4, 60).astype(int)
    return [" ".join(rng.choice(_WORDS, length)) + "." for length in lengths]


@contextlib.contextmanager
def _server() -> Iterator[tuple[subprocess.Popen[str], int]]:
    command = [sys.executable, "-m", "ranvier", "serve", _MODEL, "--port", "0"]
    command += ["--context", "64"]  # No text is longer, so this only shortens the start.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            for line in process.stderr:
                if line.startswith("Ready at"):
                    break
                log += line
            else:
                raise RuntimeError(f"The server did not start:\n{log}")
            yield process, int(line.rpartition(":")[2])
        finally:
            process.kill()


async def _closed_loop(port: int, parts: list[list[str]], count: int) -> tuple[float, list[bytes]]:
    """The seconds that `count` clients take, each asking again once answered, and the answers."""
    requests, bodies = iter(list(enumerate(map(_request, parts)))), [b""] * len(parts)
    links = [await _connect(port) for _ in range(count)]

    async def client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        for index, request in requests:
            status, bodies[index] = await _exchange(reader, writer, request)
            if status != 200:
                raise AssertionError(bodies[index])
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(client(*link) for link in links))
    return time.perf_counter() - start, bodies


async def _connect(port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    return await asyncio.open_connection("127.0.0.1", port)


def _request(texts: list[str]) -> bytes:
    """What the official client sends."""
    body = json.dumps({"model": _MODEL, "input": texts, "encoding_format": "base64"}).encode()
    head = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return head + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


async def _exchange(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes
) -> tuple[int, bytes]:
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(head.partition(b"content-length: ")[2].partition(b"\r")[0])
    return int(head[9:12]), await reader.readexactly(length)


def _rows(body: bytes) -> np.ndarray:
    packed = [base64.b64decode(each["embedding"]) for each in json.loads(body)["data"]]
    return np.stack([np.frombuffer(each, "<f4") for each in packed])


if __name__ == "__main__":
    sys.exit(app())
