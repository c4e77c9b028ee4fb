"""`ranvier serve`: a model over HTTP."""

import gc
import sys
from typing import Literal

from ranvier.core import lazy
from ranvier.core.errors import ArgumentError, printable
from ranvier.system import pages


def serve(
    model: str,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str | None = None,
    quantize: Literal["int8"] | None = None,
    context: int | None = None,
    shape: tuple[str, ...] = (),
) -> None:
    """Serve a model over HTTP, by OpenAI's protocol and the Open Inference Protocol.

    Parameters
    ----------
    model
        A name on the Hugging Face Hub, a folder, a file of nn.save, or an ONNX file.
    host
        The address to listen on. Any but loopback needs a key in RANVIER_API_KEY.
    port
        The port to listen on. With 0, a free one is chosen.
    name
        What requests call the model. By default, its name on the Hub or that of its file.
    quantize
        Quantize the weights first.
    context
        The most tokens in a prompt with its answer, or the most steps in a sequence.
    shape
        The shape of an input, such as x=-1,28,28,1, where -1 is any size. It may be repeated.
    """
    application = lazy.load("ranvier.serving.application")
    web, shapes = application.web("server"), dict(map(_shape, shape))
    is_public = not application.web("access").is_loopback(host)
    application.api_key(is_needed=is_public)
    with web.bound(host, port) as socket:
        _say(f"Loading and compiling {printable(model)}")
        made = application.app(
            model, name=name, quantize=quantize, context=context, shapes=shapes, public=is_public
        )
        # Compiling, and any weights from before quantizing, leave much freed memory behind.
        gc.collect()
        pages.return_freed()
        server = web.server(made)
        with web.draining(server):
            web.listen(socket)
            address = f"[{host}]" if ":" in host else host
            _say(f"Ready at http://{address}:{socket.getsockname()[1]}")
            server.run([socket])


def _shape(text: str) -> tuple[str, list[int | None]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size == "-1" or size.isdecimal() for size in sizes.split(",")):
        raise ArgumentError(f"--shape is an input's name and sizes, as in x=-1,28,28,1: {text!r}.")
    return name, [None if size == "-1" else int(size) for size in sizes.split(",")]


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
