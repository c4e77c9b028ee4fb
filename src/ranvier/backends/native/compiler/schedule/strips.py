"""Having a convolution pad a large argument for itself, a strip at a time, with no whole copy.

An image that the program makes is written inside its border, but an argument has no room for one.
Its readers keep their views of the padded image, which then lies nowhere. Each runs in pieces, and
`emit/strips` lays out the stretch that a piece reads just before it. So a tap in the border is
still multiplied by zero, and no bit changes.
"""

from ranvier.backends.native.compiler.schedule.kernel import Kernel
from ranvier.backends.native.compiler.schedule.program import Block, Nest, Program, walk
from ranvier.backends.native.compiler.schedule.strip_shape import (
    STRIP_ROOM,
    Strips,
    longest_strip,
    reread_bytes,
)
from ranvier.backends.native.compiler.schedule.views import Buffer, Padded

# A copy of up to this size stays in a core's cache anyway.
_CACHED_BYTES = 1 << 20
# So does that of such an example, and `partition` pads those a chunk at a time. That is quicker
# than strips, as its lengths are fixed.
_SMALL_EXAMPLE_BYTES = 768 << 10
# A convolution and its gradient share one copy, but would each make strips. That takes a tenth
# longer, until the copy is this many times larger.
_SHARED_SCALE = 4
# Each strip would read larger weights again, which costs what it saves.
_LIGHT_WEIGHT_BYTES = 256 << 10
# Neighbouring strips overlap. Together they may be this many times as long as what they cover.
_MOST_REPEATS = 2


def pad_in_strips(program: Program) -> None:
    """Drop each padded copy of an argument whose readers do better with strips."""
    unchanging = set(program.arguments) - {carry.current for carry in program.state}
    nests = [each for each in walk(program.body) if isinstance(each, Nest)]
    for block in (program.body, *[block for nest in nests for block in nest.blocks]):
        for padded in _copies(block, unchanging):
            readers = [each for each in block if padded in each.reads]
            kernels = [each.arranged() for each in readers if isinstance(each, Kernel)]
            all_can = len(kernels) == len(readers) and all(_can_take(k, padded) for k in kernels)
            if readers and all_can and not _is_copy_quicker(kernels, padded):
                block[:] = [each for each in block if padded not in each.writes]
                padded.alias, padded.is_in_strips = padded.source, True
                program.strip_size = STRIP_ROOM


def _copies(block: Block, sources: set[Buffer]) -> list[Padded]:
    written = {b for each in block if isinstance(each, Kernel) for b in each.writes}
    found = [b for b in written if isinstance(b, Padded) and b.source.whole in sources]
    return sorted(found, key=lambda buffer: buffer.serial)


def _can_take(kernel: Kernel, padded: Padded) -> bool:
    """Whether `kernel` is a product that loses nothing by taking its left factor from strips."""
    if not (kernel.is_dot and kernel.reduction):
        return False
    image, *others = *kernel.reduction.factors, *kernel.reduction.scaling
    is_plain = image.dtype == padded.spec.dtype and image.offsets is None
    if not is_plain or [f for f in (image, *others) if f.view.buffer is padded] != [image]:
        return False
    strips = Strips.of(kernel, padded)
    return (
        strips.bytes(strips.shape) <= longest_strip(padded)
        and strips.all_bytes(kernel.shape) <= _MOST_REPEATS * strips.bytes(kernel.shape)
        and reread_bytes(kernel) <= _LIGHT_WEIGHT_BYTES
    )


def _is_copy_quicker(readers: list[Kernel], padded: Padded) -> bool:
    """Whether the copy stays near enough to the core, as a whole or an example at a time."""
    strips = [(kernel.shape, Strips.of(kernel, padded)) for kernel in readers]
    is_shared = sum(each.all_bytes(shape) for shape, each in strips) >= 2 * padded.size
    is_sequence = sum(map(any, padded.widths)) == 1  # Most of its pieces are read in place.
    scale = _SHARED_SCALE if is_shared and not is_sequence else 1
    if padded.size <= scale * _CACHED_BYTES:
        return True
    # The bytes of a step along each reader's first axis, if those steps divide all of the image.
    steps = [
        padded.size // shape[0]
        for shape, each in strips
        if shape and shape[0] * each.view.strides[0] == padded.spec.size
    ]
    return len(steps) == len(readers) and max(steps) <= scale * _SMALL_EXAMPLE_BYTES
