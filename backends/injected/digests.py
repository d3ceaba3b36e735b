"""Digests of all that a function reads: its code, and the helpers and values that it names.

Triton's own key for a kernel would change with every line added above it, and knows nothing of the
Python around it.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .bytecode import code_text, codes_in, instructions, loaded_paths, words_in
from .own_files import file_of, is_own_file, is_standard

PLAIN = (bool, int, float, str, type(None))

_FRAMEWORKS = {"triton", "torch", "numpy", "builtins", "functools"}
_JIT_OPTIONS = ("noinline", "debug", "do_not_specialize", "do_not_specialize_on_alignment")
_DEEPEST = 12  # objects within objects
_LONGEST = 1000  # characters of one object's description


class Reading:
    """Follows names from some functions, into Triton functions and the user's own Python.

    Without `state`, what a program may change as it runs is left out: lists, dicts and objects.
    """

    def __init__(self, *roots: Any, state: bool = True) -> None:
        self.files: set[str] = set()  # of the code that was read
        self._state = state
        self._packages = {_package(python_function(root)) for root in roots} - _FRAMEWORKS
        self._parts: dict[Any, str] = {}
        self._open: list[int] = []  # the containers that are being described
        self._described: dict[int, tuple[Any, str]] = {}  # held, so that no id is used twice
        # A variable's name may reach `os.environ` through a helper's argument, or from a list.
        self._words: set[str] = set()
        self._reads_environment = False
        for root in roots:
            self.add(root)

    @property
    def digest(self) -> str:
        words = self._words - {"_"}  # a common separator, and where a shell puts its command
        variables = words & os.environ.keys() if self._reads_environment else ()
        settings = (f"${name}={os.environ[name]}" for name in variables)
        return digest_of(sorted({*self._parts.values(), *settings}))

    @property
    def text(self) -> str:
        return "\n".join(self._parts.values())

    def add(self, value: Any) -> None:
        text = self._describe(value)
        if not inspect.isfunction(python_function(value)):
            self._parts[text] = text

    def _describe(self, value: Any) -> str:
        if type(value).__name__ == "constexpr":
            value = value.value
        if type(value) is str:
            self._words.add(value)
        if type(value) in PLAIN or isinstance(value, enum.Enum):
            return repr(value)
        if id(value) in self._open or len(self._open) > _DEEPEST:
            return "..."
        if id(value) not in self._described:
            self._open.append(id(value))
            try:
                text = self._describe_code(value) or self._describe_data(value)
            except Exception:  # the program's object may refuse to be looked at
                text = type(value).__name__
            self._open.pop()
            self._described[id(value)] = value, digest_of(text) if len(text) > _LONGEST else text
        return self._described[id(value)][1]

    def _describe_code(self, value: Any) -> str:
        """Empty for anything but a function, a class or a module."""
        if isinstance(value, ModuleType):
            file = file_of(value) if self._is_own(value.__name__) else ""
            return self._describe_file(file) if file else value.__name__
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, functools.partial):
            return self._describe((value.func, value.args, *value.keywords.items()))
        if inspect.ismethod(value):
            return self._describe((value.__func__, value.__self__))
        if isinstance(value, (staticmethod, classmethod)):
            return self._describe(value.__func__)
        if isinstance(value, property):
            return self._describe(value.fget)
        function = python_function(value)
        if not inspect.isfunction(function):
            wrapped = getattr(value, "__dict__", {}).get("__wrapped__")  # by `functools.cache`
            return self._describe(wrapped) if wrapped else ""
        is_kernel = function is not value and _package(function) != "triton"
        if is_kernel or self._is_own(function.__module__):
            self._read(function, layers_of(value)[:-1])
        elif _package(function) not in _FRAMEWORKS and not is_standard(function):
            self._parts[function] = code_text(function.__code__)
        return code_text(function.__code__) if _is_lambda(function) else function.__name__

    def _describe_class(self, kind: type) -> str:
        if self._is_own(kind.__module__) and kind not in self._parts:
            self._parts[kind] = ""
            members = [
                (name, member)
                for name, member in vars(kind).items()
                if not name.startswith(("__", "_abc")) or inspect.isfunction(member)
            ]
            self._parts[kind] = self._describe((*kind.__bases__, *members))
        return kind.__name__

    def _describe_data(self, value: Any) -> str:
        kind = self._describe_class(type(value))
        if isinstance(value, (tuple, frozenset)) or (
            self._state and isinstance(value, (list, set))
        ):
            items = [self._describe(item) for item in value]
            return f"{kind}{items if isinstance(value, (tuple, list)) else sorted(items)}"
        if type(value).__name__ == "dtype" or isinstance(value, (range, bytes, Path)):
            return str(value)
        if not self._state or value is os.environ:
            return kind
        if isinstance(value, Mapping):
            return kind + self._describe(list(value.items()))
        if hasattr(type(value), "dtype") and hasattr(type(value), "tolist"):
            return _describe_array(value)
        if self._is_own(type(value).__module__) or kind.endswith("Namespace"):
            slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
            return kind + self._describe({**slots, **getattr(value, "__dict__", {})})
        return without_addresses(f"{value} {value!r}")

    def _describe_file(self, file: str) -> str:
        self.files.add(file)
        return file_digest(file)

    def _read(self, function: Any, layers: list[Any]) -> None:
        if function not in self._parts:
            self._parts[function] = code_text(function.__code__)  # now, as it may call itself
            outer, self._open = self._open, []
            try:
                self._parts[function] += self._bindings(function)
            finally:
                self._open = outer
            self.files.add(function.__code__.co_filename)
        for layer in layers:
            options = [(name, vars(layer)[name]) for name in _JIT_OPTIONS if vars(layer).get(name)]
            if type(layer).__name__ == "Heuristics":
                options += layer.values.items()
            if options:
                self.add((function.__name__, *options))

    def _bindings(self, function: Any) -> str:
        texts = []
        for name, value in sorted(self._named_by(function).items()):
            text = self._describe(value)
            if text != name.lstrip("."):  # a function under its own name says nothing new
                texts.append(f"{name}={text}")
        return "".join(texts)

    def _named_by(self, function: Any) -> dict[str, Any]:
        scope = scope_of(function)
        named: dict[str, Any] = {}
        codes = list(codes_in(function.__code__))
        names = {name for code in codes for name in code.co_names}
        for first, *attributes in loaded_paths(function.__code__):
            if first not in scope:
                continue
            name, value, owner = first, scope[first], None
            while attributes and isinstance(value, ModuleType) and attributes[0] in vars(value):
                owner, name = value, "." + attributes[0]
                value = vars(owner)[attributes.pop(0)]
            if owner is None or type(value) in PLAIN or _package(owner) not in _FRAMEWORKS:
                named[name if named.get(name, value) is value else first + name] = value
        for module in self._imported_by(function, codes):
            named.update(self._members(module, names))
        self._reads_environment |= bool(names & {"environ", "getenv"})
        self._words.update(word for code in codes for word in words_in(code.co_consts))
        if function.__defaults__ or function.__kwdefaults__:
            keywords = function.__kwdefaults__ or {}
            named["defaults"] = (function.__defaults__, *keywords.items())
        return named

    def _imported_by(self, function: Any, codes: list[CodeType]) -> Iterator[ModuleType]:
        """The user's own modules that it imports as it runs."""
        for steps in map(instructions, codes):
            for level, wanted, step in zip(steps, steps[1:], steps[2:]):
                if step.opname == "IMPORT_NAME":
                    with suppress(Exception):  # the function may expect that
                        if level.argval or _is_own_package(step.argval.partition(".")[0]):
                            names = wanted.argval or ()
                            yield __import__(
                                step.argval, function.__globals__, {}, names, level.argval
                            )

    def _members(self, module: ModuleType, names: set[str]) -> dict[str, Any]:
        members = {}
        for name in names & vars(module).keys():
            value = vars(module)[name]
            if isinstance(value, ModuleType) and value.__name__ == f"{module.__name__}.{name}":
                members.update(self._members(value, names))
            else:
                members[f"{module.__name__}.{name}"] = value
        return members

    def _is_own(self, module: str | None) -> bool:
        """Code that the user edits, or that is of one package with what is being read."""
        if (package := str(module).partition(".")[0]) in self._packages:
            return True
        if package in _FRAMEWORKS or package == "mpconsole":  # wherever they are installed
            return False
        return is_own_file(file_of(sys.modules.get(module or "")))


def digest_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def file_digest(file: str) -> str:
    """Empty if it cannot be read."""
    digest = hashlib.sha256()
    try:
        with Path(file).open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    except OSError:
        return ""
    return digest.hexdigest()[:16]


def without_addresses(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text)


def layers_of(kernel: Any) -> list[Any]:
    """From its outermost decorator of Triton's to the Python function."""
    layers = [kernel]
    while any(_package(kind) == "triton" for kind in type(kernel).__mro__):
        if (kernel := getattr(kernel, "fn", None)) is None:
            break
        layers.append(kernel)
    return layers


def python_function(kernel: Any) -> Any:
    return layers_of(kernel)[-1]


def scope_of(function: Any) -> Mapping[str, Any]:
    return ChainMap(_closure(function), function.__globals__)


def settings_read_by(function: Any) -> list[object]:
    """The plain values that it takes from around it, such as `n`, `self.splits` or `SIZES["m"]`."""
    if inspect.ismethod(function):
        owner, function = function.__self__, function.__func__
        scope: Mapping[str, Any] = {**scope_of(function), "self": owner}
    elif inspect.isfunction(function):
        scope = scope_of(function)
    else:
        return []
    values = list(function.__defaults__ or ())
    for first, *steps in loaded_paths(function.__code__):
        with suppress(Exception):  # it may be a local, or not be there yet
            values.append(functools.reduce(_follow, steps, scope[first]))
    return [value for value in values if _is_setting(value)]


def _follow(value: Any, step: Any) -> Any:
    """A step is an attribute's name, or a subscript in a tuple."""
    if isinstance(step, str):
        return getattr(value, step)
    return value[step[0]] if type(value) is dict or isinstance(value, (list, tuple)) else None


def _is_setting(value: Any) -> bool:
    return all(map(_is_setting, value)) if isinstance(value, tuple) else type(value) in PLAIN


def _closure(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # not yet assigned
            values[name] = cell.cell_contents
    return values


def _describe_array(array: Any) -> str:
    """Whole numbers are sizes and indices. Other values are mostly random, and set no time."""
    on_host = str(getattr(array, "device", "cpu")) == "cpu"
    counts = not array.shape or any(word in str(array.dtype) for word in ("int", "bool"))
    values = digest_of(array.tolist()) if on_host and counts else ""
    return f"{array.dtype}{tuple(array.shape)}{values}"


def _is_lambda(function: Any) -> bool:
    return bool(function.__code__.co_name == "<lambda>")


def _is_own_package(name: str) -> bool:
    spec = None if name in {*_FRAMEWORKS, "mpconsole"} else importlib.util.find_spec(name)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any(map(is_own_file, places))


def _package(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0]
