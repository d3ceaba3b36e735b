"""Chats through the model's own template, with a check that all their words come out of it.

A template may refuse a chat, or drop a part in silence: a system turn, a tool's result, the
reasoning of earlier turns. Such a chat is rearranged, as little as will bring all of it through.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cached_property, partial, reduce
from itertools import count
from typing import Any

from msgspec.structs import replace

from mpconsole.core.measure.text.chats import (
    CALLS,
    REASONING,
    Chat,
    Message,
    as_text,
    call_texts,
    sayings,
    strings_in,
    well_formed,
)

Change = Callable[[Chat], Chat]

# Some chat templates give today's date, but a resumed run must have the same windows.
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DATE = datetime(2025, 1, 1)
# Templates read a turn's reasoning under any of these, and some keep it only when asked to.
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
_KEEP_REASONING = {
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
}
_THINK_TAG = re.compile(r"</?think>")
_UNICODE_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})")
_NOT_OF_A_WORD = re.compile(r"\\+[nrt]|\W")

REARRANGED = "rearranged, so that the chat template loses no words"
UNFIT = "read as plain text, since the chat template would lose words"
NO_TEMPLATE = "read as plain text, since the model has no chat template"


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.adapted: Counter[str] = Counter()  # as in Intake

    def text(self, chat: Chat) -> str:
        """With all of the chat's words."""
        if (text := self._whole(chat)) is not None:
            return text
        if (text := self._rearranged(chat)) is not None:
            self.adapted[REARRANGED] += 1
            return text
        self.adapted[UNFIT] += 1
        return str(chat)

    def render(self, chat: Chat, *, awaits_reply: bool = False) -> str | None:
        """Unchecked. None if the model has no template, or that refuses these turns."""
        return self._render(_changed(chat, self._spelling), awaits_reply=awaits_reply)

    def _rearranged(self, chat: Chat) -> str | None:
        """More and more changes are made until it comes through. Then the needless are undone."""
        changes: list[Change] = []
        changed, text = chat, None
        for change in _REARRANGEMENTS:
            if (further := change(changed)) != changed:
                changes, changed = [*changes, change], further
                if (text := self._whole(changed)) is not None:
                    break
        for change in reversed(changes[:-1]) if text is not None else ():
            fewer = [each for each in changes if each is not change]
            if (simpler := self._whole(_changed(chat, fewer))) is not None:
                changes, text = fewer, simpler
        return text

    def _whole(self, chat: Chat) -> str | None:
        text = self.render(chat)
        return text if text is not None and survives(chat, text) else None

    @cached_property
    def _spelling(self) -> list[Change]:
        """The forms that this template needs in place of the usual ones, found by trying them."""
        asked = {"role": "user", "content": "first words"}
        call = {"name": "some_tool", "arguments": {"key": "some argument"}}
        calls = [{"type": "function", "id": "000000001", "function": call}]
        trials: dict[Change, Message] = {
            _content_as_parts: {"role": "assistant", "content": "second words"},
            _arguments_as_json: {"role": "assistant", "content": "", CALLS: calls},
        }
        needed: list[Change] = []
        for change, reply in trials.items():
            chat = Chat((asked, reply))
            usual = self._render(_changed(chat, needed)) or ""
            other = self._render(_changed(chat, [*needed, change])) or ""
            prints_parts = "'text':" in other  # as Python would, which no model has seen
            if survives(chat, other) and not (prints_parts or survives(chat, usual)):
                needed.append(change)
        return needed

    def _render(self, chat: Chat, *, awaits_reply: bool = False) -> str | None:
        tools = list(chat.tools) or None
        try:
            source = self._tokenizer.get_chat_template(tools=tools)
            options = _KEEP_REASONING | chat.options
            arguments = {name: value for name, value in options.items() if name in source} | {
                "conversation": [_with_each_reasoning_key(message) for message in chat.messages],
                "tools": tools,
                "documents": list(chat.documents) or None,
                "chat_template": _NOW.sub(lambda call: repr(_DATE.strftime(call[2])), source),
                "tokenize": False,
                "add_generation_prompt": awaits_reply,
            }
            text = self._tokenizer.apply_chat_template(**arguments)
        except Exception:  # a template raises what it likes
            return None
        return well_formed(str(text))


def _with_each_reasoning_key(message: Message) -> Message:
    if REASONING not in message:
        return message
    return message | dict.fromkeys(_REASONING_KEYS, message[REASONING])


def survives(chat: Chat, text: str) -> bool:
    """Whether each thing that the chat says has a place of its own in the text.

    A tool's result may be repeated by the reply, so that merely to find it would prove nothing.
    """
    left = _letters(text)
    for said in sorted(filter(None, map(_letters, _all_said(chat))), key=len, reverse=True):
        if said not in left:
            return False
        left = left.replace(said, " ", 1)
    return True


def _all_said(chat: Chat) -> Iterator[str]:
    for tool in chat.tools:
        yield from _descriptions(tool)
        yield str(tool["function"].get("name") or "")
    yield from strings_in(list(chat.documents))
    for said in sayings(chat.messages):
        # A template may lay out the reasoning that it finds between these tags in its own way.
        yield from _THINK_TAG.split(said)


def _descriptions(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        for key, value in schema.items():
            is_one = key == "description" and isinstance(value, str)
            yield from [value] if is_one else _descriptions(value)


def _letters(text: str) -> str:
    """What is left of a text, however a template trims, indents or escapes it."""
    return _NOT_OF_A_WORD.sub("", _UNICODE_ESCAPE.sub(lambda code: chr(int(code[1], 16)), text))


def _changed(chat: Chat, changes: Sequence[Change]) -> Chat:
    return reduce(lambda chat, change: change(chat), changes, chat)


def _each(change: Callable[[Message], Message]) -> Change:
    return lambda chat: replace(chat, messages=tuple(map(change, chat.messages)))


def _saying(message: Message, *texts: str, without: str = "") -> Message:
    kept = {key: value for key, value in message.items() if key != without}
    return kept | {"content": "\n\n".join(filter(None, texts))}


@_each
def _content_as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


@_each
def _arguments_as_json(message: Message) -> Message:
    calls = []
    for call in message.get(CALLS, ()):
        arguments = as_text(call["function"]["arguments"])
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {CALLS: calls} if calls else message


@_each
def _developer_as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _numbered_calls(chat: Chat) -> Chat:
    """Mistral's templates take only ids of nine characters. Results answer calls in order."""
    calls, results, messages = count(1), count(1), []
    for message in chat.messages:
        if CALLS in message:
            message = message | {CALLS: [c | {"id": f"{next(calls):09}"} for c in message[CALLS]]}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": f"{next(results):09}"}
        messages.append(message)
    return replace(chat, messages=tuple(messages))


def _reasoning_as_content(chat: Chat, *, tagged: bool, in_last_reply: bool) -> Chat:
    """Most templates drop only what was thought before the user last spoke."""
    asked = (at for at, message in enumerate(chat.messages) if message["role"] == "user")
    stop = len(chat.messages) if in_last_reply else max(asked, default=0)
    messages = list(chat.messages)
    for at, message in enumerate(messages[:stop]):
        thought, content = message.get(REASONING, ""), message["content"]
        if tagged and thought:
            marked = f"<think>\n{thought}\n</think>"
            messages[at] = _saying(message, marked, content, without=REASONING)
        elif not tagged and (thought or _THINK_TAG.search(content)):
            said = map(str.strip, _THINK_TAG.split(content))
            messages[at] = _saying(message, thought, *said, without=REASONING)
    return replace(chat, messages=tuple(messages))


def _a_turn_for_each_call(chat: Chat) -> Chat:
    """Llama's templates take one call a turn, and drop what is said beside it."""
    messages = []
    for message in chat.messages:
        calls = message.get(CALLS, ())
        if not calls or message["content"] or REASONING in message:
            messages.append(_saying(message, message["content"], without=CALLS))
        messages += ({"role": message["role"], "content": "", CALLS: [call]} for call in calls)
    return replace(chat, messages=tuple(messages))


def _tools_as_system(chat: Chat) -> Chat:
    return replace(_told_first(chat, chat.tools), tools=())


def _documents_as_system(chat: Chat) -> Chat:
    return replace(_told_first(chat, chat.documents), documents=())


def _told_first(chat: Chat, objects: Sequence[object]) -> Chat:
    if not objects:
        return chat
    listed, messages = "\n".join(map(as_text, objects)), list(chat.messages)
    if messages and messages[0]["role"] == "system":
        messages[0] = _saying(messages[0], messages[0]["content"], listed)
    else:
        messages.insert(0, {"role": "system", "content": listed})
    return replace(chat, messages=tuple(messages))


@_each
def _calls_as_content(message: Message) -> Message:
    if CALLS not in message:
        return message
    return _saying(message, message["content"], *call_texts(message), without=CALLS)


def _system_in_first_turn(chat: Chat) -> Chat:
    if [message["role"] for message in chat.messages[:2]] != ["system", "user"]:
        return chat
    system, first, *rest = chat.messages
    return replace(chat, messages=(_saying(first, system["content"], first["content"]), *rest))


def _others_as_user(chat: Chat, *, first_too: bool) -> Chat:
    """A system turn is often taken at the start alone."""
    messages = list(chat.messages)
    for at, message in enumerate(messages):
        is_kept = at == 0 and message["role"] == "system" and not first_too
        if message["role"] not in ("user", "assistant") and not is_kept:
            messages[at] = message | {"role": "user"}
    return replace(chat, messages=tuple(messages))


def _alternating(chat: Chat) -> Chat:
    """From the user's turn on."""
    messages: list[Message] = []
    for message in chat.messages:
        last = messages[-1] if messages else {"role": "system"}
        if last["role"] == "system" and message["role"] == "assistant":
            messages.append({"role": "user", "content": ""})
        is_plain = message.keys().isdisjoint((REASONING, CALLS)) and CALLS not in last
        if messages and last["role"] == message["role"] and is_plain:
            messages[-1] = _saying(last, last["content"], message["content"])
        else:
            messages.append(message)
    return replace(chat, messages=tuple(messages))


# The mildest first.
_REARRANGEMENTS: tuple[Change, ...] = (
    _developer_as_system,
    _numbered_calls,
    partial(_reasoning_as_content, tagged=True, in_last_reply=False),
    partial(_reasoning_as_content, tagged=False, in_last_reply=False),
    partial(_reasoning_as_content, tagged=True, in_last_reply=True),
    partial(_reasoning_as_content, tagged=False, in_last_reply=True),
    _a_turn_for_each_call,
    _documents_as_system,
    _tools_as_system,
    _calls_as_content,
    partial(_others_as_user, first_too=False),
    _system_in_first_turn,
    partial(_others_as_user, first_too=True),
    _alternating,
)
