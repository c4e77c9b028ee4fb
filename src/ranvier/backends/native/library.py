"""Loading linked code into this process, which needs no LLVM."""

import errno
import struct

from ranvier.backends.native.disk import Entry
from ranvier.core.errors import AllocationError, BackendError, Error
from ranvier.system import c_library, pages


class Library:
    """The code of `entry`, in memory that can run but not be written, until this is dropped."""

    def __init__(self, entry: Entry) -> None:
        code = bytearray(entry.code)
        for name, offset in entry.facts["imports"].items():
            struct.pack_into("P", code, offset, _imported(name))
        try:
            self._memory, start = pages.for_code(bytes(code))
        except OSError as error:
            raise _refusal(error) from None
        self.addresses: dict[str, int] = {
            name: start + offset for name, offset in entry.facts["exports"].items()
        }


def _imported(name: str) -> int:
    if (address := c_library.find(name)) is None:
        raise BackendError(
            f"Compiled code needs the C function {name}, which this Python was not linked with. "
            "Set RANVIER_BACKEND to numpy or xla."
        )
    return address


def _refusal(error: OSError) -> Error:
    if error.errno == errno.ENOMEM:
        return AllocationError("There is no memory left for compiled code. Free some and retry.")
    return BackendError(
        f"The system does not let this process run code that it has made ({error.strerror}). "
        "Allow that in its SELinux or systemd policy, or in Windows' exploit protection, or set "
        "RANVIER_BACKEND to numpy."
    )
