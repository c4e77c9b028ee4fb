"""Writes a `bcryptprimitives.dll`, which Wine 8.0 lacks, to the path that it is given.

Whatever is written in Rust, such as pydantic, takes its random bytes from `ProcessPrng` there. This
library has no code. It is one table of exports, which forwards that name to its older equivalent.
"""

import struct
import sys
from pathlib import Path

PAGE = 0x1000  # The headers take one, and the exports the next.
NAME, FORWARD = b"ProcessPrng\0", b"advapi32.SystemFunction036\0"

# The directory has 40 bytes. After it come a function's address, its name's, and its ordinal.
lists, name = PAGE + 40, PAGE + 50
exports = struct.pack("<12x7I", name, 1, 1, 1, lists, lists + 4, lists + 8)
exports += struct.pack("<IIH", name + len(NAME), name, 0) + NAME + FORWARD

headers = struct.pack("<2s58xI", b"MZ", 64)
headers += struct.pack("<4sHH12xHH", b"PE", 0x8664, 1, 240, 0x2022)  # An x86-64 DLL of one section.
headers += struct.pack("<H22xQII", 0x20B, 0x180000000, PAGE, PAGE)  # Its base and its alignments.
headers += struct.pack(
    "<H6xH6xII4xHH", 6, 6, 2 * PAGE, PAGE, 3, 0x140
)  # Versions, sizes and flags.
headers += struct.pack("<36xIII120x", 16, PAGE, len(exports))  # Of 16 directories, only the first.
headers += struct.pack("<8s4I12xI", b".edata", PAGE, PAGE, PAGE, PAGE, 0x40000040)

Path(sys.argv[1]).write_bytes(headers.ljust(PAGE, b"\0") + exports.ljust(PAGE, b"\0"))
