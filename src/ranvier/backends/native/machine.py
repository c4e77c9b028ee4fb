"""LLVM itself: from IR to object code, and from object code to callable addresses."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from ranvier.backends.native.target import Target


@functools.cache
def _target_machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=1, reloc="pic", codemodel="small", jit=True
    )


def assemble(source: str, target: Target) -> bytes:
    """Object code for the IR in `source`.

    Only the code generator runs. The IR is already vectorised and tiled, and LLVM's optimisation
    pipeline would triple the time for little gain.
    """
    machine = _target_machine(target.triple, target.cpu, target.features)
    # The global context never frees its constants and types, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


class Library:
    """Object code loaded into this process. It is unloaded when this object is dropped."""

    def __init__(self, code: bytes, symbols: Sequence[str], target: Target) -> None:
        # JITLink keeps an object's sections together. The older linker may put code and constants
        # too far apart for 32-bit offsets, and then aborts the process.
        machine = _target_machine(target.triple, target.cpu, target.features)
        linker = llvm.create_lljit_compiler(machine, use_jit_link=True)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        tracker = builder.link(linker, "program")
        self.addresses: dict[str, int] = {symbol: tracker[symbol] for symbol in symbols}
        # At exit, daemon threads may still be running this code.
        weakref.finalize(self, _unload, tracker, linker).atexit = False


def _unload(tracker: Any, linker: Any) -> None:
    tracker.close()
    linker.close()
