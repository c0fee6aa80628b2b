"""Finds an adapter's hook points in an engine's source, without importing it."""

import ast
import fnmatch
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from wedgewatch.recorder.engines.hooks import Part

_NOT_PLAIN = ("staticmethod", "classmethod", "property", "cached_property")
_DEEPEST_BASE = 8


class HookPoint(NamedTuple):
    part: str
    path: str
    found: bool
    optional: bool
    stops_clock: bool


def package_folder(engine: str) -> Path | None:
    spec = importlib.util.find_spec(engine)
    return Path(spec.origin).parent if spec and spec.origin else None


def module_file(root: Path, module: str) -> Path | None:
    stem = root.joinpath(*module.split(".")[1:])
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


def check(engine: str, root: Path, parts: Iterable[Part]) -> list[HookPoint]:
    source = _Source(engine, root)
    points = []
    for part in parts:
        wanted = [(hook.path, hook.optional, True) for hook in part.hooks]
        for path, optional, hooked in (*wanted, *((path, False, False) for path in part.reads)):
            points.append(HookPoint(part.name, path, source.has(path, hooked), optional, part.stops_clock))
    return list(dict.fromkeys(points))


class _Source:
    def __init__(self, engine: str, root: Path) -> None:
        self._engine, self._root = engine, root
        self._modules: dict[str, list[ast.stmt]] = {}

    def has(self, path: str, hooked: bool) -> bool:
        """What is `hooked` must be a plain function. What is only read may be any attribute."""
        module, _, name = path.partition(":")
        owner, _, pattern = name.rpartition(".")
        bodies = list(self._class_bodies(module, owner)) if owner else [self._body(module)]
        names = _functions if hooked else _attributes
        return any(fnmatch.filter(names(body), pattern) for body in bodies)

    def _body(self, module: str) -> list[ast.stmt]:
        if module not in self._modules:
            file = module_file(self._root, module) if module.split(".")[0] == self._engine else None
            self._modules[module] = ast.parse(file.read_bytes(), file).body if file else []
        return self._modules[module]

    def _class_bodies(self, module: str, name: str, depth: int = 0) -> Iterator[list[ast.stmt]]:
        """Of the class and its bases, wherever they are imported from."""
        for node in self._body(module) if depth < _DEEPEST_BASE else ():
            if isinstance(node, ast.ClassDef) and node.name == name:
                yield node.body
                for base in node.bases:
                    yield from self._class_bodies(module, ast.unparse(base), depth + 1)
            elif isinstance(node, ast.ImportFrom):
                origin = [*module.split(".")[: -node.level], node.module] if node.level else [node.module]
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        yield from self._class_bodies(".".join(filter(None, origin)), alias.name, depth + 1)


def _functions(body: list[ast.stmt]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if not any(ast.unparse(mark).endswith(_NOT_PLAIN) for mark in node.decorator_list):
                yield node.name
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.asname or alias.name for alias in node.names)


def _attributes(body: list[ast.stmt]) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            yield statement.name
            for node in ast.walk(statement):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    yield node.attr
        elif isinstance(statement, ast.AnnAssign):
            yield ast.unparse(statement.target)
        elif isinstance(statement, ast.Assign):
            yield from map(ast.unparse, statement.targets)
