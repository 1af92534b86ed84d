"""Imports follow the package order in docs/developing.md, and have no cycles."""

import ast
import re
from collections.abc import Iterator
from graphlib import TopologicalSorter
from pathlib import Path

import mixdet

PACKAGE = Path(mixdet.__file__).parent
DOCS = (Path(__file__).parents[1] / "docs/developing.md").read_text(encoding="utf-8")
TABLE = DOCS.partition("## Layout")[2].partition("\n## ")[0]
PACKAGE_ORDER = re.findall(r"`(\w+)/?`", " ".join(re.findall(r"(?m)^\|(.*?)\|", TABLE)))


def find_imports(node: ast.AST) -> Iterator[str]:
    """Yield the full names that `node` imports, in functions too, but not for annotations."""
    match node:
        case ast.Import(names=names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module=module, names=names, level=level):
            assert not level, "a relative import"
            yield from (f"{module}.{alias.name}" for alias in names)
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            return
    for child in ast.iter_child_nodes(node):
        yield from find_imports(child)


def list_modules() -> Iterator[tuple[str, Path]]:
    """Yield each module's top-level package and path, apart from the two entry points."""
    for path in PACKAGE.rglob("*.py"):
        package = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if package not in ("__init__", "__main__"):
            yield package, path


def test_layout_table_lists_every_package_once():
    assert sorted(PACKAGE_ORDER) == sorted({package for package, _ in list_modules()})


def test_imports_follow_package_order():
    violations = [
        f"{path.relative_to(PACKAGE)} imports {name}"
        for package, path in list_modules()
        for name in find_imports(ast.parse(path.read_bytes()))
        if name.startswith("mixdet.")
        and name.split(".")[1] not in PACKAGE_ORDER[: PACKAGE_ORDER.index(package) + 1]
    ]
    assert violations == []


def test_imports_have_no_cycles():
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for _, path in list_modules()
    }
    graph = {}
    for module, path in paths.items():
        names = set(find_imports(ast.parse(path.read_bytes())))
        graph[module] = (names | {name.rpartition(".")[0] for name in names}) & paths.keys()
    assert any(graph.values())
    TopologicalSorter(graph).prepare()  # Raises CycleError, which lists the cycle.
