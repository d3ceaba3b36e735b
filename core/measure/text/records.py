"""A record of a data set or a log, as the text or the chats that it holds."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.measure.text.chats import (
    CALLS,
    REASONING,
    ROLES,
    Chat,
    Message,
    MessageReader,
    as_text,
    filled,
    has_prose,
    is_message,
    names,
    parsed,
    sayings,
    strings_in,
    text_names,
    tool_schemas,
    well_formed,
)
from mpconsole.core.measure.text.streamed import assembled
from mpconsole.core.measure.text.tally import Tally

Document = str | Chat

_OPTION = "--corpus-field"
_SHORTEST_TEXT = 40  # characters; less may be a label, or be found in another text by chance
_NO_FRAME = Chat(())
_MOST_LISTED = 12
_DEEPEST_LISTED = 3
# A table's cell holds a chat as JSON or, from pandas, as Python would print it.
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


class UnclearRecord(InputError):
    """Only the user can say which of its fields hold the text."""


def named_fields(option: str) -> list[tuple[str, str]]:
    """Each a role, which may be empty, and a path: from `body`, or `user=q,assistant=a.text`."""
    named = []
    for entry in filter(str.strip, option.split(",")):
        role, equals, path = (part.strip() for part in entry.rpartition("="))
        if equals and not (role in ROLES and path):
            raise InputError(
                f"{_OPTION} takes NAME or ROLE=NAME, where ROLE is one of {', '.join(ROLES)}; "
                f"not {entry!r}"
            )
        named.append((role, path))
    return named


class _Fields:
    """A record's, with those inside its envelopes. Each is taken at most once."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.left = filled(record)
        self.paths: dict[str, str] = {}  # of those that were in an envelope
        self.taken: list[str] = []
        while name := next(filter(self._is_envelope, names().envelope), None):
            outer = self.path(name)
            for inner, value in filled(parsed(self.left.pop(name))).items():
                key = f"{outer}.{inner}" if inner in self.left else inner
                self.left[key], self.paths[key] = value, f"{outer}.{inner}"

    def _is_envelope(self, name: str) -> bool:
        if name not in self.left:
            return False
        value = parsed(self.left[name])
        if not isinstance(value, dict) or is_message(value):
            return False
        inside = filled(value).keys()
        return not (inside.isdisjoint(text_names()) and inside.isdisjoint(names().envelope))

    def path(self, name: str) -> str:
        return self.paths.get(name, name)

    def take(self, wanted: Iterable[str], *, numbers: bool = False) -> list[Any]:
        """Those that hold text. A list of token ids holds none."""
        values = []
        for name in (name for name in wanted if name in self.left):
            value = self.left[name]
            if any(strings_in(value)) or (numbers and isinstance(value, int | float)):
                values.append(self.left.pop(name))
                self.taken.append(self.path(name))
        return values

    def with_prose(self) -> dict[str, Any]:
        """Of those that are left, by path."""
        return {self.path(name): value for name, value in self.left.items() if has_prose(value)}


class RecordReader:
    def __init__(self, option: str, tally: Tally) -> None:
        self._named, self._tally = named_fields(option), tally
        self._messages = MessageReader(tally)
        self._unseen = [path for _, path in self._named]
        self._example: object = None

    def documents(self, record: object) -> list[Document]:
        """One; or one for each of its rival replies; or none, if it lacks the named fields."""
        if self._named:
            return self._by_option(record)
        if record is None or isinstance(record, str):
            return [well_formed(record or "")]
        if isinstance(record, list):
            return [_document(self._history(record))]
        if not isinstance(record, dict):
            raise UnclearRecord(f"{as_text(record)} is neither text nor an object")
        return self._by_names(record)

    def check_named_fields(self) -> None:
        """After the last record."""
        if not self._unseen:
            return
        if not isinstance(self._example, dict):
            raise InputError(f"it has no records with fields: leave out {_OPTION}")
        raise InputError(
            f"no record has the {_OPTION} {self._unseen[0]}; the first has {_listed(self._example)}"
        )

    def _by_option(self, record: object) -> list[Document]:
        if self._example is None:
            self._example = record
        found = [(role, path, list(_at(record, path))) for role, path in self._named]
        self._unseen = [path for _, path, values in found if path in self._unseen and not values]
        if not (isinstance(record, dict) and any(values for _, _, values in found)):
            self._tally.skipped[f"record (without the {_OPTION})"] += 1
            return []
        self._tally.fields |= {path: None for _, path, values in found if values}
        role, _, values = found[0]
        if len(found) == len(values) == 1 and not role and _is_record(whole := parsed(values[0])):
            return self._by_names(whole)
        messages = []
        for role, _, values in found:
            for value in values:
                messages += self._history(value, role)
        frame = _frame(_Fields(record)) if _has_roles(messages) else _NO_FRAME
        return [_document(messages, frame, separator="\n\n")]

    def _by_names(self, record: dict[str, Any]) -> list[Document]:
        fields = _Fields(record)
        held = fields.left.keys() & text_names()
        if "role" in fields.left and held <= set(names().content):  # a message to a line
            return [str(Chat(tuple(self._messages.message(record, ""))))]
        documents = _completion(fields, held) or self._chats(fields)
        if not fields.taken:
            return _no_text(record, fields)
        self._tally.fields |= dict.fromkeys(fields.taken)
        for path in fields.with_prose():
            self._tally.note_unread(path)
        return documents or [""]

    def _chats(self, fields: _Fields) -> list[Document]:
        """Or the record's plain text, where that has all their words."""
        known, text = names(), self._text(fields)
        prompt, replies = self._prompt(fields), self._replies(fields)
        if text is not None:
            said = [each for turns in (prompt, *replies) for each in sayings(turns)]
            if all(each in text for each in said):
                return [well_formed(text)]
            if not any(text in each for each in said):
                prompt, replies = self._placed(text, prompt, replies, fields)
        elif replies and not prompt:
            prompt = self._turn(fields.take(known.lesser_prompt), "user")
        elif not replies and not prompt:
            return [_document(self._turn(fields.take(known.lesser_text), ""))]
        elif not replies and prompt[-1]["role"] == "user":
            _check_unanswered(fields)
        system = self._turn(fields.take(known.system), "system")
        frame = _frame(fields)
        return [_document(_with_system(system, chat), frame) for chat in _answered(prompt, replies)]

    def _text(self, fields: _Fields) -> str | None:
        """A `text` that is a list of messages is left to be read as the history."""
        plain = [name for name in names().text if not _is_chat(fields.left.get(name))]
        texts = [self._messages.text(value) for value in fields.take(plain)]
        longest = max(texts, key=len, default=None)
        if longest is not None and not all(text in longest for text in texts):
            raise _rivals(fields)
        return longest

    def _placed(
        self, text: str, prompt: list[Message], replies: list[list[Message]], fields: _Fields
    ) -> tuple[list[Message], list[list[Message]]]:
        """A text beside half of an exchange is the other half."""
        if not prompt:
            return self._turn([text], "user"), replies
        if replies or prompt[-1]["role"] != "user":
            raise _rivals(fields)
        return prompt, [self._turn([text], "assistant")]

    def _prompt(self, fields: _Fields) -> list[Message]:
        known = names()
        history: list[Message] = []
        for value in fields.take((*known.history, *known.text)):
            history = _joined(history, self._history(value))
        asked = fields.take(known.prompt, numbers="instruction" in fields.left)
        if asked and not _are_replies(fields.left.get("choices")):  # a question's options
            asked += fields.take(["choices"])
        turn = self._turn([value for value in asked if not _repeats(value, history)], "user")
        if history and history[0]["role"] == "assistant":
            return _joined(turn, history)
        return _joined(history, turn)

    def _replies(self, fields: _Fields) -> list[list[Message]]:
        known = names()
        values = list(map(assembled, fields.take(known.reply, numbers=bool(fields.taken))))
        own = self._turn([value for value in values if not _is_response(value)], "assistant")
        rivals = [*filter(_is_response, values), *fields.take(known.rival_reply)]
        for value in fields.take(known.rival_replies):
            rivals += value if isinstance(value, list) else [value]
        replies = [own, *(reply for value in rivals for reply in self._within(value))]
        first, *others = list(filter(None, replies)) or [[]]
        return list(filter(None, [self._with_asides(first, fields), *others]))

    def _with_asides(self, reply: list[Message], fields: _Fields) -> list[Message]:
        """With the reasoning and the calls that a record keeps beside its reply."""
        wanted = (*names().reasoning, *names().calls) if fields.taken else ()
        asides = {name: value for name in wanted for value in fields.take([name])}
        if not asides:
            return reply
        if len(reply) == 1 and reply[0].keys().isdisjoint((REASONING, CALLS)):
            return self._messages.message(reply[0] | asides, "assistant")
        return self._messages.message(asides, "assistant") + reply

    def _within(self, value: object) -> list[list[Message]]:
        """The replies in an API's response."""
        if not _is_response(value):
            return [self._turn([value], "assistant")]
        response = filled(parsed(value))
        for name in names().rival_replies:
            if isinstance(choices := response.get(name), list):
                return [reply for choice in choices for reply in self._within(choice)]
        for name in ("body", "message", "delta", "output"):
            if isinstance(inner := parsed(response.get(name)), dict | list):
                return self._within(inner)
        if is_message(content := response.get("content")):
            return self._within(content)
        if "error" in response:
            self._tally.skipped["response (an error)"] += 1
            return []
        return [self._messages.message(response, "assistant")]

    def _turn(self, values: Sequence[object], role: str) -> list[Message]:
        """Those that are chats as they are, and then the others as one message."""
        messages: list[Message] = []
        said: list[object] = []
        for value in values:
            if _is_chat(value) or is_message(value):
                messages = _joined(messages, self._history(value, role))
            elif value not in said:
                said.append(value)
        if not said:
            return messages
        is_plain = not any(isinstance(value, dict | list) for value in said)
        content = "\n\n".join(map(as_text, said)) if is_plain else said
        return messages + self._messages.message({"content": content}, role)

    def _history(self, value: object, role: str = "") -> list[Message]:
        """Messages; or exchanges, each a pair or a record of its own; or plain text."""
        value = _written_chat(value) or value
        if not (isinstance(value, list) and any(map(_is_exchange, value))):
            return self._messages.read(value, role)
        messages: list[Message] = []
        for item in value:
            if not _is_exchange(item):
                messages += self._messages.read(item, role)
            elif isinstance(item, list):
                messages += Chat.of(("user", item[0]), ("assistant", item[1])).messages
            else:
                for each in self._by_names(item):
                    messages += each.messages if isinstance(each, Chat) else self._turn([each], "")
        return messages


def _completion(fields: _Fields, held: set[str]) -> list[Document]:
    """A `prompt` and its `completion` are a base model's text, or have been through a template."""
    known, wanted = names(), ("prompt", "completion")
    if "prompt" not in held or not held <= set(wanted):
        return []
    of_a_chat = (*known.system, *known.tools, *known.reasoning, *known.calls, "documents")
    if not fields.left.keys().isdisjoint(of_a_chat):
        return []
    if not all(isinstance(v, str) and not _is_chat(v) for v in map(fields.left.get, held)):
        return []
    prompt, *completion = fields.take(wanted)
    if not completion:
        _check_unanswered(fields)
        return [well_formed(prompt)]
    is_spaced = prompt[-1].isspace() or completion[0][0].isspace()
    return [well_formed(prompt + ("" if is_spaced else "\n") + completion[0])]


def _repeats(prompt: object, history: list[Message]) -> bool:
    """Many data sets have a chat's first or last prompt in a column of its own too."""
    text = as_text(prompt).strip()
    asked = [message["content"].strip() for message in history if message["role"] == "user"]
    return any(text in each for each in asked) if len(text) >= _SHORTEST_TEXT else text in asked


def _answered(prompt: list[Message], replies: list[list[Message]]) -> list[list[Message]]:
    """A chat for each reply. A reply may repeat the prompt, and the prompt may hold a reply."""
    chats: list[list[Message]] = []
    for reply in replies:
        if (chat := _joined(prompt, reply)) not in chats:
            chats.append(chat)
    if not any(all(message in chat for message in prompt) for chat in chats):
        chats.insert(0, prompt)
    return chats


def _joined(before: list[Message], after: list[Message]) -> list[Message]:
    """With nothing twice, where `after` tells the chat from its start or repeats its end."""
    if not (before and after):
        return before or after
    if _words(before[-len(after) :]) == _words(after):
        return before
    system = [message for message in before if message["role"] == "system"]
    spoken = [message for message in before if message["role"] != "system"]
    retold = [message for message in after if message["role"] != "system"]
    if retold and retold[0]["role"] == "user" and _words(spoken[:1]) == _words(retold[:1]):
        return _with_system(system, after)
    return before + after


def _with_system(system: list[Message], chat: list[Message]) -> list[Message]:
    return [message for message in system if _words([message])[0] not in _words(chat)] + chat


def _words(messages: list[Message]) -> list[tuple[object, ...]]:
    return [tuple(map(each.get, ("role", "content", REASONING, CALLS))) for each in messages]


def _has_roles(messages: list[Message]) -> bool:
    return any(message["role"] for message in messages)


def _frame(fields: _Fields) -> Chat:
    """What a record gives the chat template beside its messages."""
    tools = tool_schemas(fields.take(names().tools))
    retrieved = [parsed(value) for value in fields.take(["documents"])]
    listed = (
        each for value in retrieved for each in (value if isinstance(value, list) else [value])
    )
    documents = (each if isinstance(each, dict) else {"text": as_text(each)} for each in listed)
    options = fields.left.pop("chat_template_kwargs", None)
    return Chat((), tuple(tools), tuple(documents), options if isinstance(options, dict) else {})


def _document(messages: list[Message], frame: Chat = _NO_FRAME, separator: str = "\n") -> Document:
    """Words that nobody says, and a reply with no prompt, make no chat."""
    roles = {message["role"] for message in messages}
    if not (frame.tools or frame.documents or roles - {"", "assistant"} or len(roles) > 1):
        return separator.join(filter(None, (str(Chat((message,))) for message in messages)))
    spoken = tuple(message | {"role": message["role"] or "user"} for message in messages)
    return replace(frame, messages=spoken)


def _written_chat(value: object) -> Any:
    if not (isinstance(value, str) and _WRITTEN_CHAT.match(value)):
        return None
    if isinstance(messages := parsed(value), list):
        return messages
    try:
        return ast.literal_eval(value.strip())
    except (ValueError, SyntaxError, RecursionError):
        return None


def _is_chat(value: object) -> bool:
    value = _written_chat(value) or value
    return isinstance(value, list) and any(map(is_message, value))


def _is_exchange(item: object) -> bool:
    if isinstance(item, list):
        return len(item) == 2 and all(isinstance(each, str) for each in item)
    if not isinstance(item, dict) or is_message(item):
        return False
    known, held = names(), filled(item).keys()
    asks = not held.isdisjoint((*known.prompt, *known.lesser_prompt))
    return asks and not held.isdisjoint(known.reply)


def _is_record(value: object) -> bool:
    if not isinstance(value, dict) or is_message(value):
        return False
    return not text_names().isdisjoint(filled(value))


def _is_response(value: object) -> bool:
    """As against a reply that happens to be JSON, all of which is the model's words."""
    response = parsed(value)
    if not isinstance(response, dict) or (is_message(response) and "message" not in response):
        return False
    fields = filled(response)
    if any(_are_replies(fields.get(name)) for name in (*names().rival_replies, "output")):
        return True
    marks = ("body", "message", "delta", "error", *names().content, *names().calls)
    return response is value and not fields.keys().isdisjoint(marks)


def _are_replies(value: object) -> bool:
    """Whether it is an API's list of them."""
    marks = ("message", "delta", "content", "finish_reason", "index", "type")
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not first.keys().isdisjoint(marks)


def _at(value: object, path: str) -> Iterator[object]:
    """What a dotted path leads to. In a list, a number picks one item, and a name takes each."""
    if not path:
        yield from () if value is None else [value]
        return
    value = parsed(value)
    if isinstance(value, list):
        step, _, rest = path.partition(".")
        if step.isdecimal():
            yield from _at(value[int(step)], rest) if int(step) < len(value) else ()
        else:
            yield from (found for item in value for found in _at(item, path))
    elif isinstance(value, dict):
        # A key may have dots of its own. One that is spelled as it was typed comes first.
        for key in sorted(value, key=lambda key: (not path.startswith(key), -len(key))):
            if f"{path.lower()}.".startswith(f"{key.strip().lower()}."):
                yield from _at(value[key], path[len(key.strip()) + 1 :])
                return


def _no_text(record: dict[str, Any], fields: _Fields) -> list[Document]:
    """An empty document, if the field that would hold its text is empty."""
    blank = {key.strip().lower() for key in record} - fields.left.keys()
    if record and (blank.isdisjoint(text_names()) or _unknown_prose(fields)):
        raise _unclear(f"no field is known to hold its text, and it has {_listed(record)}")
    return [""]


def _check_unanswered(fields: _Fields) -> None:
    if unknown := _unknown_prose(fields):
        asked = fields.taken[-1]
        raise UnclearRecord(
            f"{unknown} may be the reply to {asked}: give {_OPTION} "
            f"user={asked},assistant={unknown}, or {_OPTION} {asked} to read that alone"
        )


def _unknown_prose(fields: _Fields) -> str:
    """The first field that is left with enough words to be a text, or else nothing."""
    known = {fields.path(name) for name in (*names().system, *names().tools, "documents")}
    return next(
        (
            path
            for path, value in fields.with_prose().items()
            if path not in known and max(map(len, strings_in(value))) >= _SHORTEST_TEXT
        ),
        "",
    )


def _rivals(fields: _Fields) -> UnclearRecord:
    return _unclear(f"{' and '.join(fields.taken)} hold different texts")


def _unclear(problem: str) -> UnclearRecord:
    return UnclearRecord(f"{problem}: name those to read with {_OPTION}")


def _listed(record: dict[str, Any]) -> str:
    """Its fields' paths, those with text first."""
    leaves = dict(_leaves(record, _DEEPEST_LISTED))
    paths = sorted(leaves, key=lambda path: not has_prose(leaves[path]))
    more = f" and {len(paths) - _MOST_LISTED} more" if len(paths) > _MOST_LISTED else ""
    return ", ".join(paths[:_MOST_LISTED]) + more


def _leaves(record: dict[str, Any], depth: int) -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        inner = value[0] if isinstance(value, list) and value and not _is_chat(value) else value
        if isinstance(inner, dict) and inner and depth > 1:
            yield from ((f"{key}.{path}", leaf) for path, leaf in _leaves(inner, depth - 1))
        else:
            yield key, value
