"""JSON and YAML: no key dropped silently, no input without a bound."""

import json
import re
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import MIB, read_text

T = TypeVar("T")

MAX_JSON_BYTES = 64 * MIB
MAX_YAML_BYTES = 16 * MIB
MAX_DEPTH = 64
MAX_YAML_VALUES = 1_000_000  # counted with aliases expanded
YAML_SUFFIXES = (".yaml", ".yml")


def read_json(path: Path) -> Any:
    return parse_json(read_text(path, MAX_JSON_BYTES), path)


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, MAX_YAML_BYTES), path)


def parse_json(text: str, source: str | Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if (key := _repeated(name for name, _ in pairs)) is not None:
            raise InputError(f"{source}: the key {pairs[key][0]!r} appears twice; keep one")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=unique)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg})"
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{source}: nested too deeply, or holds an endless number") from None


def parse_yaml(text: str, source: str | Path, *, python_tags: bool = False) -> Any:
    """One YAML document. Aliases share objects, so treat the result as read-only.

    With `python_tags`, what PyYAML wrote for a Python object is read as plain data.
    """
    try:
        return yaml.load(text, _UntaggingLoader if python_tags else _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InputError(f"{source}{place}: {error.problem or error.context}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: not valid YAML ({str(error).splitlines()[0]})") from None


def to_yaml(value: object) -> str:
    return yaml.dump(
        msgspec.to_builtins(value), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000
    )


def convert(value: object, kind: type[T], source: str | Path) -> T:
    """`value` as a typed structure, or an error that names the field."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).replace("`", "").partition(" - at $")
        where = f", {place.lstrip('.')}" if place else ""
        raise InputError(f"{source}{where}: {problem[:1].lower()}{problem[1:]}") from None


def _repeated(keys: Iterable[Hashable]) -> int | None:
    """The position of the first key that was seen before."""
    seen = set()
    for position, key in enumerate(keys):
        if key in seen:
            return position
        seen.add(key)
    return None


class _Loader(yaml.SafeLoader):
    """Checks each node as it is composed, before an alias bomb can be expanded."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise _problem(f"nested deeper than {MAX_DEPTH} levels", self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        if id(node) not in self._sizes:
            self._sizes[id(node)] = self._checked_size(node)
        return node

    def _checked_size(self, node: yaml.Node) -> int:
        if isinstance(node, yaml.ScalarNode):
            return 1
        if node.end_mark is None:
            raise _problem("an alias refers to its own parent", node.start_mark)
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if (twice := _repeated(key.value for key in keys)) is not None:
                key = keys[twice]
                raise _problem(f"the key {key.value!r} appears twice; keep one", key.start_mark)
        size = 1 + sum(self._sizes[id(child)] for child in children)
        if size > MAX_YAML_VALUES:
            raise _problem(f"expands to more than {MAX_YAML_VALUES:,} values", node.start_mark)
        return size


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _problem(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    """YAML 1.1 reads 010 as eight; people mean ten."""
    return int(node.value) if node.value.isdecimal() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)

# YAML 1.1 reads 1e6 as text; people mean a number.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"),
        list("-+0123456789."),
    )


# Last, since a loader copies its parent's tables when it gets a constructor.
class _UntaggingLoader(_Loader):
    """It never imports or calls what a tag names."""


def _untagged(loader: _Loader, tag: str, node: yaml.Node) -> object:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        # An enum's member is written as a call, with its value as the first argument.
        return items[0] if tag.startswith("object/apply:") and items else items
    return node.value or tag.partition(":")[2]


_UntaggingLoader.add_multi_constructor("tag:yaml.org,2002:python/", _untagged)
