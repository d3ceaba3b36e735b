"""Which of its arguments a kernel stores to, and which it loads from, going by its source."""

from __future__ import annotations

import ast
import functools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from .bytecode import code_text
from .digests import python_function, scope_of

_MAKES_A_POINTER = ("make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of")
_DESCRIBES = ("dtype", "type", "shape", "block_shape")

LOAD, STORE, ATOMIC, UNKNOWN = "load", "store", "atomic", "unknown"

_ADDRESS = "(address)"


class _Addresses(ast.NodeTransformer):
    """Gives one name to all pointers that are made from numbers, and not from a parameter."""

    def __init__(self, function: Any) -> None:
        self._parameters = {parameter.arg for parameter in function.args.args}

    def visit_Call(self, call: ast.Call) -> ast.Call | ast.BinOp:
        self.generic_visit(call)
        if _verb(call) not in ("to", "cast") or not any(map(_is_pointer_type, call.args)):
            return call
        if any(name.id in self._parameters for name in _addressed(call)):
            return call
        return ast.BinOp(ast.Name(_ADDRESS, ast.Load()), ast.Add(), call)


class PointerUses:
    def __init__(
        self, source: str, helper: Callable[[ast.expr], PointerUses | None] = lambda _: None
    ) -> None:
        """`helper` gives the uses of a function that the kernel calls, if they can be had."""
        function: Any = ast.parse(textwrap.dedent(source)).body[0]
        _Addresses(function).visit(function)
        self._nodes, self._helper = list(ast.walk(function)), helper
        callees = [node.func for node in self._nodes if isinstance(node, ast.Call)]
        known: dict[ast.AST, set[str]] = {node: set() for node in self._uses_without_access()}
        for call in (node for node in self._nodes if isinstance(node, ast.Call)):
            known.update(self._accesses_by(call))
        self._accesses: dict[str, set[str]] = {}  # by parameter, in their order

        def accesses(first: str) -> set[str]:
            names = self._derived_from(first)
            uses = (known.get(node, {UNKNOWN}) for node in self._nodes if _is_use(node, names))
            return set().union(*uses)

        for parameter in function.args.args:
            self._accesses[parameter.arg] = accesses(parameter.arg)
        # As a grouped matmul does, whose tensors come as a table of addresses.
        self.may_store_elsewhere: bool = bool(accesses(_ADDRESS) - {LOAD}) or any(
            inner.may_store_elsewhere for inner in map(helper, callees) if inner
        )

    @property
    def only_stored(self) -> set[str]:
        return {name for name, kinds in self._accesses.items() if kinds == {STORE}}

    @property
    def only_loaded(self) -> set[str]:
        return {name for name, kinds in self._accesses.items() if kinds == {LOAD}}

    @property
    def loaded(self) -> set[str]:
        return {name for name, kinds in self._accesses.items() if kinds & {LOAD, ATOMIC}}

    def _accesses_by(self, call: ast.Call) -> dict[ast.AST, set[str]]:
        if helper := self._helper(call.func):
            given: dict[Any, ast.expr] = dict(zip(helper._accesses, call.args))
            given.update({keyword.arg: keyword.value for keyword in call.keywords})
            return {
                name: helper._accesses.get(parameter, {UNKNOWN})
                for parameter, argument in given.items()
                for name in _pointers(argument)
            }
        if (kind := _verb(call).partition("_")[0]) in (LOAD, STORE, ATOMIC):
            return {name: {kind} for name in _addressed(call)}
        return {}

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
def pointer_uses(function: Any, callers: tuple[Any, ...] = ()) -> PointerUses:
    def helper(callee: ast.expr) -> PointerUses | None:
        inner = python_function(named := _named(callee, scope_of(function)))
        if inner is named or inner in (*callers, function):
            return None
        return pointer_uses(inner, (*callers, function))

    try:
        return PointerUses(code_text(function.__code__), helper)
    except (SyntaxError, AttributeError):  # its source cannot be had
        return PointerUses("def unknown(): pass")


def _named(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """What `helper` or `module.helper` stands for."""
    if isinstance(node, ast.Attribute):
        module = _named(node.value, scope)
        return vars(module).get(node.attr) if isinstance(module, ModuleType) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _is_use(node: ast.AST, names: set[str]) -> bool:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names


def _verb(call: ast.Call) -> str:
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _is_pointer_type(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _verb(node) == "pointer_type"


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
