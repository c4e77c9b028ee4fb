"""LLVM itself: from IR to machine code. It is imported only for what the disk cache lacks."""

import functools
from typing import Any

import llvmlite.binding as llvm

from ranvier.backends.native.compiler.link import link
from ranvier.backends.native.disk import Entry
from ranvier.backends.native.target import Target


@functools.cache
def _target_machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=1, reloc="pic", codemodel="small", jit=True
    )


def assemble(source: str, target: Target) -> Entry:
    """Linked code for the IR in `source`.

    Only the code generator runs. The IR is already vectorised and tiled, and LLVM's optimisation
    pipeline would triple the time for little gain.
    """
    # Linux's triple gives an ELF object on every system. The code makes no system call, and calls
    # only C functions with a few numbers and pointers. Where those are passed otherwise,
    # `ir/function.py` and `link.py` translate.
    triple = f"{target.architecture}-unknown-linux-gnu"
    machine = _target_machine(triple, target.cpu, target.features)
    # The global context never frees its constants and types, so each module gets its own.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = triple
        module.data_layout = str(machine.target_data)
        module.verify()
        return link(machine.emit_object(module))
