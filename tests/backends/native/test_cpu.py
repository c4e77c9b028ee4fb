"""Naming the CPU, and remembering its name."""

import functools
import os
import sys

import llvmlite.binding as llvm
import pytest

import ranvier as rv
from ranvier.backends.native import cpu
from ranvier.backends.native.target import make_target
from ranvier.system import hardware

HOST = make_target(None, 1)


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """`host_cpu` as a process sees it at its start, with a cache of its own."""
    monkeypatch.setenv("RANVIER_CACHE_DIR", str(tmp_path))
    return cpu.host_cpu.__wrapped__


def pretend(monkeypatch, machine_name, llvm_name, cpuinfo):
    monkeypatch.setattr(hardware, "architecture", lambda: machine_name)
    monkeypatch.setattr(hardware, "cpu_facts", cpuinfo.splitlines)
    monkeypatch.setattr(llvm, "get_host_cpu_name", functools.partial(str, llvm_name))


def test_the_remembered_cpu_is_llvms(new_process):
    first, second = new_process(), new_process()
    assert first == second
    assert (second.name, second.features) == (
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features(),
    )


def test_machines_that_share_a_cache_keep_their_own_cpus(new_process, monkeypatch):
    def name(llvm_name, features, speed):
        cpuinfo = f"BogoMIPS\t: {speed}\nFeatures\t: {features}\nCPU part\t: 0xd0c\n"
        pretend(monkeypatch, "aarch64", llvm_name, cpuinfo)
        return new_process().name

    assert name("newer", "fp atomics", 50) == "newer"
    assert name("older", "fp", 50) == "older"
    assert name("not asked", "fp atomics", 51) == "newer"


def test_a_cpu_that_cannot_be_recognised_is_not_remembered(new_process, monkeypatch):
    for name in ("apple-m2", "apple-m1"):
        pretend(monkeypatch, "aarch64", name, "")
        assert new_process()[:2] == ("aarch64", name)


def test_another_architecture_is_an_error(new_process, monkeypatch):
    pretend(monkeypatch, "riscv64", "", "")
    with pytest.raises(rv.Error, match="x86-64 and AArch64, and this is riscv64"):
        new_process()


@pytest.mark.skipif(not HOST.is_x86 or sys.platform != "linux", reason="It is about x86 on Linux.")
def test_an_x86_is_recognised_by_its_maker_and_model_from_every_core():
    cores, signatures = os.sched_getaffinity(0), []
    try:
        for core in cores:
            os.sched_setaffinity(0, {core})
            signatures.append(cpu._x86_signature())
    finally:
        os.sched_setaffinity(0, cores)
    assert signatures == signatures[:1] * len(cores)
    maker, model = map(bytes.fromhex, signatures[0][:2])
    with open("/proc/cpuinfo") as file:
        described = file.read()
    assert f"vendor_id\t: {(maker[4:8] + maker[12:] + maker[8:12]).decode()}\n" in described
    assert f"stepping\t: {model[0] & 15}\n" in described
