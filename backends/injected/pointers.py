"""Which of its arguments a kernel only stores to, and which it loads from, going by its source."""

from __future__ import annotations

import ast
import functools
import textwrap
from collections.abc import Iterator
from typing import Any

from .digests import code_text

_MAKES_A_POINTER = ("make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of")
_DESCRIBES = ("dtype", "type", "shape", "block_shape")


class PointerUses:
    """An argument that is used in any other way, such as by a helper, is in neither set."""

    def __init__(self, source: str) -> None:
        self.only_stored: set[str] = set()
        self.loaded: set[str] = set()
        function: Any = ast.parse(textwrap.dedent(source)).body[0]
        self._nodes = list(ast.walk(function))
        calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        stores = [name for call in calls if _verb(call) == "store" for name in _addressed(call)]
        loads = [name for call in calls if _reads(call) for name in _addressed(call)]
        harmless = {*stores, *self._uses_without_access()}
        for parameter in function.args.args:
            names = self._derived_from(parameter.arg)
            uses = {node for node in self._nodes if _is_use(node, names)}
            if uses <= harmless and uses.intersection(stores):
                self.only_stored.add(parameter.arg)
            if uses.intersection(loads):
                self.loaded.add(parameter.arg)

    def _assignments(self) -> Iterator[tuple[set[str], list[ast.Name]]]:
        """The names that each one sets, and those that it may take a pointer from."""
        for node in self._nodes:
            if isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign)) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                names = {name.id for target in targets for name in _pointers(target)}
                if names:
                    yield names, _pointers(node.value)

    def _derived_from(self, parameter: str) -> set[str]:
        names, known = {parameter}, 0
        while len(names) > known:
            known = len(names)
            for targets, sources in self._assignments():
                if any(source.id in names for source in sources):
                    names |= targets
        return names

    def _uses_without_access(self) -> Iterator[ast.AST]:
        for _, sources in self._assignments():
            yield from sources
        for node in self._nodes:
            if isinstance(node, ast.Attribute) and node.attr in _DESCRIBES:
                yield node.value
            elif isinstance(node, ast.Compare):  # `is None`
                yield node.left


@functools.cache
def pointer_uses(function: Any) -> PointerUses:
    try:
        return PointerUses(code_text(function.__code__))
    except (SyntaxError, AttributeError):  # its source cannot be had
        return PointerUses("def unknown(): pass")


def _is_use(node: ast.AST, names: set[str]) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names


def _verb(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _reads(call: ast.Call) -> bool:
    return _verb(call) == "load" or _verb(call).startswith("atomic_")


def _addressed(call: Any) -> list[ast.Name]:
    """In `tl.store(pointer, ...)`, and in `descriptor.store(offsets, ...)`."""
    named = [keyword.value for keyword in call.keywords if keyword.arg in ("pointer", "base")]
    return [name for part in (call.func.value, *call.args[:1], *named) for name in _pointers(part)]


def _pointers(node: ast.AST) -> list[ast.Name]:
    """The names of which the expression may be an offset."""
    if isinstance(node, ast.Name):
        return [node]
    if isinstance(node, ast.Call) and _verb(node) in _MAKES_A_POINTER:
        return _addressed(node)
    if isinstance(node, ast.BinOp):
        return _pointers(node.left) + _pointers(node.right)
    if isinstance(node, ast.IfExp):
        return _pointers(node.body) + _pointers(node.orelse)
    if isinstance(node, ast.Tuple):
        return [name for item in node.elts for name in _pointers(item)]
    return _pointers(node.value) if isinstance(node, ast.Subscript) else []
