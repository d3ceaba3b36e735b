"""A reply that a server streamed, and that its log kept as the chunks of OpenAI's API."""

from collections import defaultdict
from typing import Any

from mpconsole.core.measure.text.chats import CALLS, names, parsed

_EVENT = "data:"  # starts a line of server-sent events
_LAST_EVENT = "[DONE]"


def assembled(reply: object) -> object:
    """As the response would be had it not been streamed. Any other reply is returned as it is."""
    chunks = _events(reply) if isinstance(reply, str) else reply
    if not (isinstance(chunks, list) and chunks and all(map(_is_chunk, chunks))):
        return reply
    deltas = defaultdict(list)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        # The API for base models has no delta.
        deltas[str(choice.get("index"))].append(choice.get("delta") or choice)
    return {"choices": [{"message": _message(each)} for each in deltas.values()]}


def _events(text: str) -> object:
    if not text.lstrip().startswith(_EVENT):
        return parsed(text)
    events = (line.strip().removeprefix(_EVENT).strip() for line in text.split("\n"))
    return [parsed(event) for event in events if event not in ("", _LAST_EVENT)]


def _is_chunk(chunk: object) -> bool:
    choices = chunk.get("choices") if isinstance(chunk, dict) else None
    return isinstance(choices, list) and all(map(_is_piece, choices))


def _is_piece(choice: object) -> bool:
    return isinstance(choice, dict) and (isinstance(choice.get("delta"), dict) or "text" in choice)


def _message(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    functions = defaultdict(list)
    for call in (call for delta in deltas for call in delta.get(CALLS) or ()):
        functions[call.get("index")].append(call.get("function") or {})
    calls = [_joined(pieces, ("name", "arguments")) for pieces in functions.values()]
    said = _joined(deltas, (*names().content, *names().reasoning))
    return {"role": "assistant", **said, CALLS: calls}


def _joined(pieces: list[dict[str, Any]], fields: tuple[str, ...]) -> dict[str, str]:
    return {
        name: "".join(piece[name] for piece in pieces if isinstance(piece.get(name), str))
        for name in fields
    }
