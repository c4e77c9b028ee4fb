"""Linking LLVM's objects, and loading them without LLVM."""

import concurrent.futures
import ctypes
import errno
import gc
import struct
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest

import ranvier as rv
from ranvier.backends.native.compiler import ir, machine
from ranvier.backends.native.compiler.link import link
from ranvier.backends.native.disk import Entry
from ranvier.backends.native.library import Library
from ranvier.backends.native.target import make_target
from ranvier.system import c_library, pages
from tests.systems import needs_posix

HOST = make_target(None, 1)
RULES = "win64cc" if c_library.IS_WIN64 else ""

# Each load needs another kind of relocation on AArch64. The gaps put them on different pages.
WIDTHS = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "<16 x i8>": 16}
CONTENT = [bytes(range(10 * width, 11 * width)) for width in WIDTHS.values()]


def constant(name, content):
    escaped = "".join(f"\\{byte:02x}" for byte in content)
    return f'@{name} = private constant [{len(content)} x i8] c"{escaped}", align 16\n'


def copying_constants(gap):
    source, body = "", ""
    for i, (kind, content) in enumerate(zip(WIDTHS, CONTENT, strict=True)):
        source += constant(f"gap{i}", b"\xff" * gap) + constant(f"c{i}", content)
        body += f"%v{i} = load volatile {kind}, ptr @c{i}\n"
        body += f"%p{i} = getelementptr i8, ptr %out, i64 {16 * i}\n"
        body += f"store volatile {kind} %v{i}, ptr %p{i}\n"
    return f"{source}define {RULES} void @main(ptr %out) nounwind {{\n{body}ret void\n}}"


def object_for(source, architecture):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{architecture}-unknown-linux-gnu"
    generator = llvm.Target.from_triple(triple).create_target_machine(
        reloc="pic", codemodel="small"
    )
    return generator.emit_object(llvm.parse_assembly(source))


def call(entry, *arguments):
    loaded = Library(entry)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))(loaded.addresses["main"])(
        *arguments
    )


@pytest.mark.parametrize("gap", [1, 4000, 70_000])
def test_code_finds_its_constants(gap):
    out = np.zeros(16 * len(WIDTHS), np.uint8)
    call(machine.assemble(copying_constants(gap), HOST), out.ctypes.data)
    assert out.tobytes() == b"".join(content.ljust(16, b"\0") for content in CONTENT)


@pytest.mark.parametrize("gap", [1, 4000, 70_000])
def test_aarch64_loads_point_at_their_constants_on_any_host(gap):
    code = link(object_for(copying_constants(gap), "aarch64")).code
    pages, loaded = {}, []
    for place in range(0, code.index(bytes.fromhex("c0035fd6")), 4):  # Up to `ret`.
        (word,) = struct.unpack_from("<I", code, place)
        if word & 0x9F000000 == 0x90000000:  # adrp
            pages[word & 31] = (place >> 12) + (word >> 29 & 3) + (word >> 5 & 0x7FFFF) * 4
        elif word & 0x3B400000 == 0x39400000:  # ldr, with an unsigned offset
            width = 16 if word >> 23 & 1 else 1 << (word >> 30)
            start = pages[word >> 5 & 31] * 4096 + (word >> 10 & 0xFFF) * width
            loaded.append(code[start : start + width])
    assert loaded == CONTENT


CALLS = """
declare double @{name}(double, double)
define internal void @first(ptr %x) noinline nounwind section ".text.other" {{
  %y = call double @{name}(double 7.5, double 2.0)
  store double %y, ptr %x
  ret void
}}
define {rules} void @main(ptr %x) nounwind {{
  tail call void @first(ptr %x)
  ret void
}}
"""


def test_code_calls_across_sections_and_into_the_c_library():
    out = np.zeros(1)
    call(machine.assemble(CALLS.format(rules=RULES, name="fmod"), HOST), out.ctypes.data)
    assert out.tolist() == [1.5]


def test_a_c_function_gets_each_argument_in_its_place():
    function = ir.Function(module := ir.Module())
    text, result = function.pointer_parameter(), function.pointer_parameter()
    result.store(function.result_of_c(rv.int64, "strtoll", text, 0, 7))
    module.define(function, "main", exported=True)
    text, out = ctypes.create_string_buffer(b"123"), np.zeros(1, np.int64)
    call(machine.assemble(str(module), HOST), text, out.ctypes.data)
    assert out.item() == int("123", 7)


def test_a_frame_of_many_pages_can_be_written_from_its_far_end():
    function = ir.Function(module := ir.Module())
    result, frame = function.pointer_parameter(), function.allocate(200_000)
    frame.store_atomic(7)
    result.store(frame.load_atomic())
    module.define(function, "main", exported=True)
    out, entry = np.zeros(1, np.int64), machine.assemble(str(module), HOST)
    with concurrent.futures.ThreadPoolExecutor() as fresh:  # Its stack has not grown yet.
        fresh.submit(call, entry, out.ctypes.data).result()
    assert out.item() == 7


def test_a_missing_c_function_is_an_error():
    with pytest.raises(rv.Error, match="needs the C function no_such_function"):
        Library(machine.assemble(CALLS.format(rules=RULES, name="no_such_function"), HOST))


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("@x = global i32 1", "with variables"),
        ("@x = global i32 0", "with variables"),
        ("declare void @f()\ndefine ptr @main() nounwind { ret ptr @f }", "a relocation of kind"),
    ],
)
def test_what_cannot_be_linked_is_an_error(architecture, source, message):
    with pytest.raises(rv.Error, match=message):
        link(object_for(source, architecture))


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_code_cannot_be_written_and_goes_with_its_library():
    def permissions():
        with open("/proc/self/maps") as lines:
            spans = [(*line.split()[0].split("-"), line.split()[1]) for line in lines]
        return [mode for low, high, mode in spans if int(low, 16) <= address < int(high, 16)]

    loaded = Library(machine.assemble(copying_constants(1), HOST))
    address = loaded.addresses["main"]
    assert permissions() == ["r-xp"]
    del loaded
    gc.collect()
    assert "r-xp" not in permissions()


@pytest.mark.parametrize(
    ("number", "message"), [(errno.EACCES, "SELinux or systemd"), (errno.ENOMEM, "no memory left")]
)
@needs_posix("mprotect")
def test_a_system_that_refuses_code_gives_an_error(monkeypatch, number, message):
    def refuse(*arguments):
        ctypes.set_errno(number)
        return -1

    monkeypatch.setattr(pages._process, "mprotect", refuse)
    with pytest.raises(rv.Error, match=message):
        Library(Entry(bytes(4), {"exports": {}, "imports": {}}))
