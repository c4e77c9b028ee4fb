"""Linking: from LLVM's ELF object to one block of code that runs at any page boundary.

LLVM has linkers of its own, but they work in memory, so that every process would have to load
LLVM. That takes about as long as training a small model. Generated code has no variables and
refers to its constants by their distance, which leaves little to do here. The formats are those of
the System V ABI and of its supplements for x86-64 and AArch64.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ranvier.backends.native.disk import Entry
from ranvier.core.errors import BackendError
from ranvier.system import c_library

_HEADER = struct.Struct("<18xH20xQ12xH")  # The machine, and the sections' place and number.
_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")  # Its name, binding and type, section, and offset there.
_RELOCATION = struct.Struct("<QIIq")  # Its offset, kind, symbol and addend.
_WORD = struct.Struct("<I")

_SYMBOL_TABLE, _RELOCATION_TABLE = 2, 4  # Kinds of section.
_WRITTEN, _LOADED = 1, 2  # Flags of a section.
_GLOBAL = 1

# LLVM calls functions such as `fmod` of its own accord, and always by Linux's rules. This passes on
# up to four integers, or four floats, by Microsoft's, under which a callee keeps more registers.
_WIN64_CALL = bytes.fromhex(
    "4989c9 4989d0 4889f2 4889f9 "  # mov r9, rcx; mov r8, rdx; mov rdx, rsi; mov rcx, rdi
    "4883ec28 "  # sub rsp, 40, of which 32 bytes are the callee's to use
    "ff150a000000 "  # call [rip + 10]
    "4883c428 c3 cccccccccc"  # add rsp, 40; ret
)
_X86_JUMP = bytes.fromhex("ff2502000000 0f0b")  # jmp [rip + 2]; ud2

# For each ELF machine, code that goes to the address in the 8 bytes that follow it.
_JUMPS = {
    62: _WIN64_CALL if c_library.IS_WIN64 else _X86_JUMP,
    183: bytes.fromhex("50000058 00021fd6"),  # ldr x16, . + 8; br x16
}

# Kinds of relocation. The two machines use different numbers.
_DISTANCES = {2, 4, 261}  # X86_64_PC32, X86_64_PLT32, AARCH64_PREL32
_BRANCHES = {282, 283}  # AARCH64_JUMP26, AARCH64_CALL26
_PAGE_DISTANCE = 275  # AARCH64_ADR_PREL_PG_HI21
# AARCH64_ADD_ABS_LO12_NC and the five AARCH64_LDST*_ABS_LO12_NC, with their units in bytes.
_PAGE_OFFSETS = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16}


class _Section(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int
    link: int  # Of a symbol table, the section with its names.
    info: int  # Of a relocation table, the section that it changes.
    alignment: int

    def content(self, elf: bytes) -> bytes:
        return elf[self.offset : self.offset + self.size]


def link(elf: bytes) -> Entry:
    """The code and constants of the object `elf`, ready for `Library`.

    Its facts are the `exports`, with the offset of each function, and the `imports`, with the
    offset at which the address of each function of the C library must be written.
    """
    machine, table, count = _HEADER.unpack_from(elf)
    headers = _SECTION.iter_unpack(elf[table : table + count * _SECTION.size])
    sections = [_Section(*fields) for fields in headers]

    code, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _LOADED:
            if section.flags & _WRITTEN:
                raise _unlinkable("variables")
            starts[number] = _append(code, section.content(elf), section.alignment)

    offsets, exports, imports = {}, {}, {}
    for number, (name, is_global, home, offset) in enumerate(_symbols(elf, sections)):
        if home in starts:
            offsets[number] = starts[home] + offset
            if is_global:
                exports[name] = offsets[number]
        elif is_global:
            offsets[number] = _append(code, _JUMPS[machine], 16)
            imports[name] = _append(code, bytes(8), 8)

    for section in sections:
        if section.kind == _RELOCATION_TABLE and section.info in starts:
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(section.content(elf)):
                place = starts[section.info] + offset
                (word,) = _WORD.unpack_from(code, place)
                _WORD.pack_into(code, place, _patched(word, kind, place, offsets[symbol] + addend))
    return Entry(bytes(code), {"exports": exports, "imports": imports})


def _append(code: bytearray, content: bytes, alignment: int) -> int:
    start = len(code) + -len(code) % max(alignment, 1)
    code += bytes(start - len(code)) + content
    return start


def _symbols(elf: bytes, sections: list[_Section]) -> Iterator[tuple[str, bool, int, int]]:
    (table,) = (section for section in sections if section.kind == _SYMBOL_TABLE)
    names = sections[table.link].content(elf)
    for start, info, home, offset in _SYMBOL.iter_unpack(table.content(elf)):
        yield names[start : names.index(0, start)].decode(), info >> 4 == _GLOBAL, home, offset


def _patched(word: int, kind: int, place: int, goal: int) -> int:
    """The 32 bits at `place`, made to refer to `goal`."""
    if kind in _DISTANCES:
        return _field(goal - place, 32)
    if kind in _BRANCHES:
        return word | _field((goal - place) >> 2, 26)
    if kind == _PAGE_DISTANCE:
        pages = _field((goal >> 12) - (place >> 12), 21)
        return word | (pages & 3) << 29 | (pages >> 2) << 5
    if kind in _PAGE_OFFSETS and goal % _PAGE_OFFSETS[kind] == 0:
        return word | (goal & 0xFFF) // _PAGE_OFFSETS[kind] << 10
    raise _unlinkable(f"a relocation of kind {kind}")


def _field(value: int, bits: int) -> int:
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise BackendError(
            "This function is too large to compile in one piece. Use rv.scan in place of a long "
            "Python loop, or jit its parts."
        )
    return value % (1 << bits)


def _unlinkable(what: str) -> BackendError:
    return BackendError(
        f"LLVM made code with {what}, which the native backend cannot link. Please report this "
        "with the output of `ranvier info`, and set RANVIER_BACKEND to numpy or xla meanwhile."
    )
