"""Hashes of values, code and directories, which invalidate caches and workflow results."""

import ast
import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

_SOURCE_ROOT = Path(__file__).parents[2]
# An import statement, or a quoted MODULE:FUNCTION as in the table of measures.
_IMPORT = re.compile(r"""(?:from |import |["'])(mixdet(?:\.\w+)*)(?: import (\([^)]*|.*))?""")


def compute_digest(value: object) -> str:
    """Return 16 hex digits that hash `value`: strings and numbers, in lists and tuples."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


@cache
def compute_code_version(reference: str) -> str:
    """Return a hash of MODULE or MODULE:FUNCTION, and of all mixdet modules that it imports.

    Comments, docstrings and layout do not count, nor what FUNCTION does not use of its MODULE.
    """
    return _hash_import_closure(reference, _read_normalized_code)


@cache
def compute_source_version(module: str) -> str:
    """Return a hash like `compute_code_version`'s but of the raw text, which needs no parsing."""
    return _hash_import_closure(module, _read_source)


def compute_directory_fingerprint(directories: Iterable[Path], exclude: Path) -> str:
    """Return a hash of the names, sizes and times of the files in `directories` but `exclude`."""
    visited, entries = {os.path.realpath(exclude)}, []
    for root in directories:
        for directory, subdirectories, names in os.walk(root, followlinks=True):
            if (real_path := os.path.realpath(directory)) in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
            for name in sorted(names):
                with contextlib.suppress(OSError):  # The dataset reader reports broken links.
                    stat = Path(directory, name).stat()
                    entries.append(
                        (directory, name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                    )
    return compute_digest(entries)


def _hash_import_closure(reference: str, read_code: Callable[[str], str]) -> str:
    hashes, pending = {}, [reference]
    while pending:
        if (name := pending.pop()) not in hashes:
            hashes[name], imports = _scan_code(read_code(name))
            pending += imports
    return compute_digest(sorted(hashes.items()))


@cache
def _scan_code(code: str) -> tuple[str, list[str]]:
    """Return a hash of `code`, and the mixdet modules that it imports."""
    candidates = []
    for module, names in _IMPORT.findall(code):
        candidates += [module, *(f"{module}.{name}" for name in re.findall(r"\w+", names))]
    imports = [name for name in candidates if "." in name and _get_source_path(name).is_file()]
    return hashlib.sha256(code.encode()).hexdigest(), imports


@cache
def _get_source_path(module: str) -> Path:
    path = _SOURCE_ROOT.joinpath(*module.split("."))
    return file if (file := path.with_suffix(".py")).is_file() else path / "__init__.py"


@cache
def _read_source(module: str) -> str:
    return _get_source_path(module).read_text(encoding="utf-8")


@cache
def _read_normalized_code(reference: str) -> str:
    module, _, function = reference.partition(":")
    tree = ast.parse(_read_source(module))
    if function:
        tree.body = _select_used_statements(tree.body, {function})
    statements = list(tree.body)
    for statement in statements:  # The list grows. `ast.walk` would also visit every expression.
        statements += getattr(statement, "body", [])
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
            statement.value.value = ""
    return ast.unparse(tree)


def _select_used_statements(body: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """Return the statements of `body` that `names` depend on, and those that define nothing."""
    selected = []
    for statement in body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            defined = {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            defined = {statement.name}
        else:
            defined = _find_names(statement, ast.Store)
        if defined & names or not defined:
            selected.append(statement)
    used = names.union(*(_find_names(statement, ast.Load) for statement in selected))
    return selected if used == names else _select_used_statements(body, used)


def _find_names(tree: ast.AST, context: type[ast.expr_context]) -> set[str]:
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    return {node.id for node in nodes if isinstance(node.ctx, context)}
