"""Single examples become a batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ranvier.core import dtypes, intake, tree
from ranvier.core.errors import ShapeError
from ranvier.core.ragged import Ragged, is_ragged, round_length
from ranvier.core.structure import Path

_Array = NDArray[Any]


def collate(examples: Sequence[Any], indices: Sequence[int], where: str) -> Any:
    """Stack equally structured examples into one tree of arrays. Errors cite their `indices`.

    Tuples and mappings are structure. A list of numbers, or of such lists, is one array.
    Arrays that differ in their first axis become a `Ragged`.
    """
    first = examples[0]
    if _are_plain(examples):
        stacked = np.array(examples)
        return narrowed(stacked) if type(first) is float else stacked
    layout = _fields(first)
    for index, example in zip(indices, examples, strict=True):
        if _fields(example) != layout:
            raise ShapeError(
                f"The examples of {where} differ in structure: example {indices[0]} is "
                f"{_describe(first)}, but example {index} is {_describe(example)}."
            )
    if isinstance(first, Mapping):
        return {
            key: collate([example[key] for example in examples], indices, f"{where}[{key!r}]")
            for key in first
        }
    if layout is not None:
        columns = enumerate(zip(*examples, strict=True))
        parts = [collate(column, indices, f"{where}[{place}]") for place, column in columns]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    return _stack(examples, indices, where)


def frames_in(example: Any, path: Path = ()) -> Iterator[Path]:
    """The paths of the frames and series in one example."""
    if (fields := _fields(example)) is None:
        yield from [path] if intake.is_frame(example) else []
        return
    for key in range(fields) if isinstance(fields, int) else example:
        yield from frames_in(example[key], (*path, key))


def with_parts(examples: Sequence[Any], path: Path, change: Callable[[list[Any]], Any]) -> Any:
    """`examples`, with `change` applied to the list of what they have at `path`."""
    if not path:
        return change(list(examples))
    if len({_fields(example) for example in examples}) > 1:
        return examples  # For `collate` to refuse.
    parts = with_parts([example[path[0]] for example in examples], path[1:], change)
    return [_with_part(each, path[0], part) for each, part in zip(examples, parts, strict=True)]


def _with_part(example: Any, key: Any, part: Any) -> Any:
    if isinstance(example, Mapping):
        return {**example, key: part}
    parts = (*example[:key], part, *example[key + 1 :])
    return type(example)(*parts) if hasattr(example, "_fields") else parts


def with_lists_padded(batch: Any) -> Any:
    """A ready batch of a model's inputs and targets, with a `Padded` for each ragged list.

    Where the inputs are lists of examples, one that happens to have equal lengths is stacked.
    """
    if type(batch) not in (tuple, list) or not batch:
        return batch
    inputs = batch[0].values() if type(batch[0]) is dict else [batch[0]]
    rows = {len(each) for each in inputs if type(each) is list}

    def padded(part: Any) -> Any:
        if type(part) is dict:
            return {key: padded(each) for key, each in part.items()}
        if is_ragged(part):
            ragged = Ragged.read(part, "a batch")
            return ragged.padded(steps=round_length(ragged.shape[1]))
        if type(part) is list and len(part) in rows and _are_arrays_of_one_shape(part):
            return np.stack([intake.read(example, "a batch") for example in part])
        return part

    return type(batch)(map(padded, batch))


def _are_arrays_of_one_shape(examples: Sequence[Any]) -> bool:
    shapes = {getattr(example, "shape", None) for example in examples}
    return len(shapes) == 1 and None not in shapes and not intake.columns_of(examples[0])


def narrowed(doubles: _Array) -> _Array:
    """Python's numbers in float32, unless that would change the whole part of an id or a time."""
    with np.errstate(over="ignore"):
        singles = doubles.astype(np.float32)
    sizes = np.abs(doubles[singles != doubles])
    # Past 64 bits, a number is a magnitude such as 1e30, and counts nothing.
    return doubles if np.any((sizes > 2**24) & (sizes < 2**64)) else singles


def _are_plain(examples: Sequence[Any]) -> bool:
    """Whether these are arrays or numbers of one shape and type, which NumPy stacks as they are."""
    first = examples[0]
    kind = type(first)
    if any(type(example) is not kind for example in examples):
        return False
    if kind is not np.ndarray and not issubclass(kind, np.generic):
        return kind is float or (kind is int and -(2**63) <= min(examples) <= max(examples) < 2**63)
    shape, dtype = first.shape, first.dtype
    return dtypes.is_supported(dtype) and all(
        example.shape == shape and example.dtype == dtype for example in examples
    )


def _fields(example: Any) -> frozenset[Any] | int | None:
    if isinstance(example, Mapping):
        return frozenset(example)
    # PyTorch datasets often give [image, label] for (image, label).
    is_record = isinstance(example, list) and any(
        isinstance(item, Mapping | tuple) or getattr(item, "shape", ()) for item in example
    )
    return len(example) if is_record or isinstance(example, tuple) else None


def _describe(example: Any) -> str:
    if isinstance(example, Mapping):
        return f"a dict with the keys {list(example)}"
    return "one value" if _fields(example) is None else f"a sequence of {len(example)}"


def _stack(examples: Sequence[Any], indices: Sequence[int], where: str) -> _Array | Ragged:
    if columns := intake.shared_columns(examples):
        examples = [intake.select(e, columns, f"an example of {where}") for e in examples]
    arrays = [
        intake.read(example, f"example {index} of {where}", finite=True)
        for example, index in zip(examples, indices, strict=True)
    ]
    if all(array.shape == arrays[0].shape for array in arrays):
        return _in_own_dtype(np.stack(arrays), examples)
    ragged = Ragged(arrays, indices, where)
    ragged.values = _in_own_dtype(ragged.values, examples)
    return ragged


def _in_own_dtype(joined: _Array, examples: Sequence[Any]) -> _Array:
    is_narrowed = joined.dtype == np.float64 and _is_python(examples)
    return narrowed(joined) if is_narrowed else joined


def _is_python(examples: Sequence[Any]) -> bool:
    first = examples[0]
    return not hasattr(first, "dtype") and all(
        type(leaf) in (bool, int, float) for leaf in tree.leaves(list(examples))
    )
