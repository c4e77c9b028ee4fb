"""The `ranvier` command."""

import io
import os
import sys
from collections.abc import Sequence

from cyclopts import App, Parameter

from ranvier.cli import bench, cache, info, inspect, serve
from ranvier.core.errors import Error
from ranvier.system import processes

__all__ = ["main"]

_app = App(
    name="ranvier",
    help="Tensors, automatic differentiation and neural networks.",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
_app.command(bench.bench)
_app.command(info.info)
_app.command(inspect.inspect)
_app.command(serve.serve)
_app.command(App(name="cache", help="Manage the cache of compiled code.")).command(cache.clear)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default the one in `sys.argv`, and give its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its code page may lack a tensor's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = int(_app(arguments) or 0)
        sys.stdout.flush()
        return status
    except Error as error:
        print(f"ranvier: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        if not processes.is_broken_pipe(error):
            raise
        # The reader, such as `head`, has had enough. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
