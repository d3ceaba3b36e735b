"""Chats in the form that chat templates take, from the messages of any API or data set."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import msgspec

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.measure.text.tally import Tally

# It has a `role` and a `content`, both strings, and may have `reasoning_content` and `tool_calls`.
# Its other keys are the record's own.
Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING = "reasoning_content"
CALLS = "tool_calls"

_MOST_KEYS = 3  # of a chat's first message: a role, a content and a name
# Two words in a row, or a run of a script that has no spaces.
_PROSE = re.compile(r"[^\W\d]{2}[,.:;]?\s+[^\W\d]{2}|[\u0e00-\u0eff\u3040-\u9fff]{4}")


class Names(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """See configs/records.yaml."""

    text: tuple[str, ...]
    lesser_text: tuple[str, ...]
    system: tuple[str, ...]
    history: tuple[str, ...]
    prompt: tuple[str, ...]
    lesser_prompt: tuple[str, ...]
    reply: tuple[str, ...]
    rival_reply: tuple[str, ...]
    rival_replies: tuple[str, ...]
    tools: tuple[str, ...]
    envelope: tuple[str, ...]
    wrapper: tuple[str, ...]
    role: tuple[str, ...]
    content: tuple[str, ...]
    reasoning: tuple[str, ...]
    calls: tuple[str, ...]
    roles: dict[str, str]
    call_parts: frozenset[str]
    result_parts: frozenset[str]
    reasoning_parts: frozenset[str]
    media_parts: frozenset[str]


@cache
def names() -> Names:
    path = CONFIGS / "records.yaml"
    return convert(read_yaml(path), Names, path)


@cache
def text_names() -> frozenset[str]:
    """The fields by which a record is known to hold text."""
    known = names()
    replies = (*known.reply, *known.rival_reply, *known.rival_replies)
    return frozenset((*known.text, *known.lesser_text, *known.history, *known.prompt, *replies))


class Chat(msgspec.Struct, frozen=True):
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    documents: tuple[dict[str, Any], ...] = ()  # that were retrieved for it
    options: dict[str, Any] = {}  # the record's own `chat_template_kwargs`

    @staticmethod
    def of(*turns: tuple[str, str]) -> "Chat":
        """From pairs of a role and what it says."""
        return Chat(tuple({"role": role, "content": content} for role, content in turns))

    def __str__(self) -> str:
        """For a model that has no chat template."""
        lines = [as_text(each) for each in (*self.tools, *self.documents)]
        for message in self.messages:
            lines += [message.get(REASONING, ""), message["content"], *call_texts(message)]
        return well_formed("\n".join(filter(None, lines)))


def sayings(messages: Iterable[Message]) -> Iterator[str]:
    """Each text that they hold."""
    for message in messages:
        yield message.get(REASONING, "")
        yield message["content"]
        for call in message.get(CALLS, ()):
            yield from strings_in(call["function"])


def call_texts(message: Message) -> list[str]:
    return [as_text(call["function"]) for call in message.get(CALLS, ())]


def well_formed(text: str) -> str:
    """JSON can hold half a surrogate pair, which no tokenizer takes."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def strings_in(value: object) -> Iterator[str]:
    """At any depth, less the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from strings_in(each)


def has_prose(value: object) -> bool:
    """As against ids, labels, addresses and dates."""
    return any(_PROSE.search(text) for text in strings_in(value))


def parsed(value: object) -> Any:
    """The list or object that a string holds as JSON. Anything else is returned as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def filled(record: dict[str, Any]) -> dict[str, Any]:
    """By names in lower case. A table that is saved as JSON has every column in every record."""
    return {
        key.strip().lower(): value
        for key, value in record.items()
        if value or isinstance(value, int | float)
    }


def is_message(value: object) -> bool:
    return isinstance(value, dict) and not filled(value).keys().isdisjoint(names().role)


def opens_a_chat(item: object) -> bool:
    """As the first of a list. A record with a `role` or an `author` among much else does not."""
    fields = filled(item) if isinstance(item, dict) else {}
    role = _stated_role(fields)
    return names().roles.get(role, role) in ROLES and len(fields) <= _MOST_KEYS


def tool_schemas(value: object) -> list[dict[str, Any]]:
    """As OpenAI's chat API has them."""
    value = parsed(value)
    if isinstance(value, list):
        return [schema for each in value for schema in tool_schemas(each)]
    if not isinstance(value, dict):
        return [{"type": "function", "function": {"name": "", "description": as_text(value)}}]
    if declared := value.get("functionDeclarations") or value.get("function_declarations"):
        return tool_schemas(declared)
    if isinstance(value.get("function"), dict):
        return [value]
    function = {
        "parameters" if key == "input_schema" else key: parsed(each)
        for key, each in value.items()
        if (key, each) != ("type", "function")
    }
    return [{"type": "function", "function": function}]


class _Parts(msgspec.Struct):
    """What one message holds, sorted by kind."""

    texts: list[str] = []
    reasoning: list[str] = []
    calls: list[dict[str, Any]] = []
    results: list[Message] = []


class MessageReader:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    def read(self, value: object, role: str) -> list[Message]:
        """A message, a list of them, or what one says. `role` is for those that name none."""
        if isinstance(value, dict) and is_message(value):
            return self.message(value, role)
        if not (isinstance(value, list) and any(map(is_message, value))):
            return self.message({"content": value}, role)
        messages: list[Message] = []
        for message in (message for item in value for message in self.read(item, role)):
            # OpenAI's Responses API lists a turn's reasoning as an item before that turn.
            if messages and _only_reasons(messages[-1]) and message["role"] == "assistant":
                reasoning = [messages.pop()[REASONING], message.get(REASONING)]
                message |= {REASONING: "\n".join(filter(None, reasoning))}
            messages.append(message)
        return messages

    def message(self, record: dict[str, Any], role: str) -> list[Message]:
        """Tools' results come out as messages of their own, before the rest."""
        known, fields, parts = names(), filled(record), _Parts()
        stated = _stated_role(fields)
        for name in (name for name in known.content if name in fields):
            is_data = stated == "tool" and isinstance(fields[name], dict)
            self._add(as_text(fields[name]) if is_data else fields[name], parts)
        reasoning = (self.text(fields[name]) for name in known.reasoning if name in fields)
        parts.reasoning += dict.fromkeys(reasoning)  # servers repeat it under each of its names
        for name in (name for name in known.calls if name in fields):
            parts.calls += _calls(fields[name])
        if stated in known.call_parts and all(map(_is_call, parts.texts)):  # as in ShareGPT
            stated, parts.calls, parts.texts = "assistant", parts.calls + _calls(parts.texts), []

        taken = (*known.role, *known.content, *known.reasoning, *known.calls)
        others = {name: value for name, value in fields.items() if name not in taken}
        wordy = [name for name, value in others.items() if name != "name" and has_prose(value)]
        if not (parts.texts or parts.calls or parts.results):
            parts.texts += (as_text(others.pop(name)) for name in wordy)
        for name in (name for name in wordy if name in others):
            self._tally.note_unread(f"a message's {name}")

        if not stated and (parts.calls or parts.reasoning):
            stated = "assistant"
        content = "\n".join(filter(None, parts.texts))
        message = others | {"role": known.roles.get(stated, stated) or role, "content": content}
        if thought := "\n".join(filter(None, parts.reasoning)):
            message[REASONING] = thought
        if parts.calls:
            message[CALLS] = parts.calls
        if parts.results and not (content or thought or parts.calls):
            return parts.results
        return [*parts.results, message]

    def _add(self, part: object, parts: _Parts) -> None:
        if isinstance(part, list):
            for each in part:
                self._add(each, parts)
        elif isinstance(part, dict):
            self._add_block(part, parts)
        elif part is not None:
            parts.texts.append(as_text(part))

    def _add_block(self, block: dict[str, Any], parts: _Parts) -> None:
        known, fields = names(), filled(block)
        kind = str(fields.get("type") or next(iter(fields), ""))
        inner = fields if "type" in fields else fields.get(kind)
        source = fields.get("source")
        if kind in known.call_parts:
            parts.calls += _calls(inner)
        elif kind in known.result_parts and isinstance(inner, dict):
            parts.results.append(self._result(inner))
        elif kind in known.reasoning_parts and "type" in fields:
            held = ("thinking", "reasoning", "summary", "content", "text")
            parts.reasoning += (self.text(fields[name]) for name in held if name in fields)
        elif fields.get("thought") is True:
            parts.reasoning.append(self.text(fields.get("text")))
        elif isinstance(source, dict) and source.get("type") == "text":  # a document
            self._add(source.get("data"), parts)
        elif kind in known.media_parts and ("type" in fields or not has_prose(block)):
            self._tally.skipped["attachment (not text)"] += 1
        elif name := _only_text(block):
            self._add(block[name], parts)
        else:  # data, as in a tool's result
            parts.texts.append(as_text(block))

    def _result(self, block: dict[str, Any]) -> Message:
        said = _first(block, ("content", "output", "response"))
        content = as_text(said) if isinstance(said, dict) else self.text(said)
        message = {"role": "tool", "content": content}
        if id := block.get("tool_use_id") or block.get("call_id"):
            message["tool_call_id"] = id
        if name := block.get("name"):
            message["name"] = name
        return message

    def text(self, value: object) -> str:
        """All the words of a content, whatever its parts."""
        if isinstance(value, str):
            return value
        parts = _Parts()
        self._add(value, parts)
        said = [*parts.reasoning, *parts.texts, *map(as_text, (*parts.calls, *parts.results))]
        return "\n".join(filter(None, said))


def _only_text(block: dict[str, Any]) -> str:
    """The key that holds all of a block's words, if one does."""
    keys = {key for key, value in block.items() if value and not key.endswith("type")}
    name = next((name for name in names().content if name in block), "")
    return name if keys <= {name} or str(block.get("type")).endswith("text") else ""


def _stated_role(fields: dict[str, Any]) -> str:
    role = next((fields[name] for name in names().role if name in fields), "")
    if isinstance(role, dict):
        role = role.get("role", "")
    return unicodedata.normalize("NFKC", str(role)).strip(" \t\n.:").lower()


def _only_reasons(message: Message) -> bool:
    return REASONING in message and not (message["content"] or CALLS in message)


def _is_call(text: str) -> bool:
    return not isinstance(parsed(text), str)


def _calls(value: object) -> list[dict[str, Any]]:
    """Their arguments as objects, as templates take them, though OpenAI's API sends JSON text."""
    value = parsed(value)
    if isinstance(value, list):
        return [call for each in value for call in _calls(each)]
    if not isinstance(value, dict):
        value = {"arguments": value}
    function = value["function"] if isinstance(value.get("function"), dict) else value
    given = _first(function, ("arguments", "input", "args", "parameters"))
    if given is None and "name" not in function:
        given = function
    arguments = {} if given in (None, "") else parsed(given)
    call = {
        "type": "function",
        "function": {"name": function.get("name") or "", "arguments": arguments},
    }
    id = _first(value, ("call_id", "id"))
    return [call | {"id": id} if id else call]


def _first(fields: dict[str, Any], wanted: Sequence[str]) -> Any:
    return next((fields[name] for name in wanted if fields.get(name) is not None), None)
