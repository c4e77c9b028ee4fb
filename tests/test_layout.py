"""Rules on the source that import-linter and ruff cannot state."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import grimp

import ranvier as rv

SOURCE = Path(rv.__file__).parent
LARGEST_CYCLE = 5


def test_no_cycle_of_imports_that_run_is_large():
    graph = grimp.build_graph("ranvier", exclude_type_checking_imports=True, cache_dir=None)
    for module in graph.modules:
        cycle = graph.find_upstream_modules(module) & graph.find_downstream_modules(module)
        largest = 1 if module.startswith("ranvier.core.") else LARGEST_CYCLE
        assert len(cycle | {module}) <= largest, sorted(cycle)


def is_private(name):
    is_named_tuples = name in ("_asdict", "_fields", "_field_defaults", "_make", "_replace")
    return name.startswith("_") and not name.endswith("__") and not is_named_tuples


def private_fields(path):
    """The private names that a file's classes define, and those that it reads of other objects."""
    defined, read = set(), set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ClassDef):
            defined |= {getattr(member, "name", "") for member in node.body}
            fields = [member.target for member in node.body if isinstance(member, ast.AnnAssign)]
            defined |= {field.id for field in fields}
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if is_own else read).add(node.attr)
    return set(filter(is_private, defined)), read


def test_no_package_reads_the_private_fields_of_another():
    files = {path.relative_to(SOURCE): private_fields(path) for path in SOURCE.rglob("*.py")}
    owners = defaultdict(set)
    for path, (defined, _) in files.items():
        for name in defined:
            owners[name].add(path.parts[0])
    # Other classes have fields of these names too, which only their own files may read.
    owners |= {name: {"core"} for name in filter(is_private, vars(rv.Tensor))}
    trespasses = [
        f"{path} reads {name}"
        for path, (defined, read) in files.items()
        for name in read - defined
        if owners[name] and path.parts[0] not in owners[name]
    ]
    assert trespasses == []


def test_only_one_package_knows_the_system():
    unportable = r"sys\.platform|os\.(name|uname|sysconf|register_at_fork|fsync|sched_)|CDLL|fcntl"
    for path in SOURCE.rglob("*.py"):
        found = re.search(unportable, path.read_text(encoding="utf-8"))
        assert path.parent == SOURCE / "system" or not found, path


def test_no_file_is_read_or_written_in_the_systems_code_page():
    for path in SOURCE.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        for call in re.findall(r"(?:(?<![.\w])(?<!def )open|\.(?:read|write)_text)\(.*", text):
            assert re.search(r'encoding=|"[rwax]b"', call), (path, call)
