"""Write docs/run.svg: the terminal partway through a real run of examples/mnist.py.

Run it with `python scripts/picture_a_run.py`.
"""

import io
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).parents[1]
EXAMPLE = "examples/mnist.py"
COLUMNS = 92
ERASE_LINE = "\r\x1b[2K"
# The first drawing of the bar below the fifth epoch's line, up to where the next drawing starts.
MOMENT = re.compile(rf"epoch 5/\d+  loss .*?  step [^\r]*(?={re.escape(ERASE_LINE)})", re.DOTALL)

# Rich's own template loads a font from the web. This one needs nothing but itself.
SVG = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font-family: "DejaVu Sans Mono", Menlo, Consolas, monospace; \
font-size: {char_height}px; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def output_until_the_moment() -> str:
    """What the example writes to a terminal, up to `MOMENT`."""
    reader, terminal = pty.openpty()
    environment = os.environ | {"COLUMNS": str(COLUMNS), "TERM": "xterm-256color"}
    environment.pop("NO_COLOR", None)
    command = [sys.executable, EXAMPLE]
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=terminal) as run:
        os.close(terminal)
        written = b""
        try:
            while not (found := MOMENT.search(written.decode(errors="ignore"))):
                written += read_more(reader)
        finally:
            run.kill()
            os.close(reader)
    return found.string[: found.end()]


def read_more(reader: int) -> bytes:
    try:
        more = os.read(reader, 4096)
    except OSError:  # How Linux reports that the terminal's other end has closed.
        more = b""
    return more or sys.exit("The run ended without drawing its bar after the fifth epoch.")


def main() -> None:
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(f"$ python {EXAMPLE}", style="bold", highlight=False)
    for line in output_until_the_moment().split("\r\n"):
        console.print(Text.from_ansi(line.rpartition(ERASE_LINE)[2]))
    picture = console.export_svg(title="", code_format=SVG, unique_id="run")
    (ROOT / "docs" / "run.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    main()
