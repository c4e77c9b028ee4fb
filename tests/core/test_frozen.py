"""`Frozen` behaves as a frozen dataclass does."""

import dataclasses
import pickle

import pytest

from ranvier.core.frozen import Frozen


class Point(Frozen):
    x: int
    y: int = 2


class Pair(Point):
    pass


def test_it_is_a_value():
    assert Point(1) == Point(1, 2) == Point(y=2, x=1) == pickle.loads(pickle.dumps(Point(1)))
    assert len({Point(1), Point(1, 2), Point(1, 3), Pair(1)}) == 3
    assert dataclasses.asdict(dataclasses.replace(Point(1), y=5)) == {"x": 1, "y": 5}
    assert repr(Pair(1)) == "Pair(x=1, y=2)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        Point(1).x = 2


@pytest.mark.parametrize(("values", "named"), [((), {}), ((1, 2, 3), {}), ((1,), {"z": 3})])
def test_other_arguments_are_refused(values, named):
    with pytest.raises(TypeError, match="Point"):
        Point(*values, **named)


def test_a_class_is_declared_by_its_first_use_of_any_kind():
    class Base(Frozen):
        sizes: list = dataclasses.field(default_factory=list, kw_only=True)

    class Asked(Base):
        x: int

    @dataclasses.dataclass(frozen=True)
    class Decorated(Base):
        y: int

    assert "__init__" not in vars(Asked)
    assert [field.name for field in dataclasses.fields(Asked)] == ["sizes", "x"]
    assert vars(Decorated(3)) == {"sizes": [], "y": 3}
