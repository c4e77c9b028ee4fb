"""The script that checks the oldest allowed releases can find what it runs."""

from scripts import check_floors


def test_each_floor_names_tests_that_exist():
    assert set(check_floors.floors()) == set(check_floors.TESTS)
    paths = {path for paths in check_floors.TESTS.values() for path in paths}
    assert [path for path in paths if not (check_floors.PROJECT / "tests" / path).exists()] == []
