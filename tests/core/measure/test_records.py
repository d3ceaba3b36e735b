import json

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.measure.text.chats import Chat
from mpconsole.core.measure.text.records import RecordReader
from mpconsole.core.measure.text.tally import Tally

Q, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
B = {"role": "assistant", "content": "b"}
S = {"role": "system", "content": "s"}
FUNCTION = {"name": "look", "description": "Looks it up", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"type": "function", "function": {"name": "look", "arguments": {"for": "x"}}}
RESULT = {"role": "tool", "content": "found"}
LONG = "These are enough words to be somebody's reply to a prompt."


def read(record, field="", tally=None):
    return RecordReader(field, tally or Tally()).documents(record)


def chat(*messages, **frame):
    return Chat(messages, **frame)


@pytest.mark.parametrize(
    "record",
    [
        [Q, A],
        {"messages": [Q, A]},
        {"Messages": json.dumps([Q, A])},
        {"messages": repr([Q, A])},  # as pandas writes a cell
        {"messages": [Q, A], "text": None, "prompt": "q", "id": 7},
        {"messages": [Q, A], "user": "an id", "response": "a"},
        {"text": [Q, A]},
        {"messages": [Q], "response": "a"},
        {"messages": [Q], "response": A},
        {"messages": [Q], "completion": [A]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "ＧPT:", "value": "a"}]},
        {"conversation": [{"input": "q", "output": "a"}]},
        {"history": [["q", "a"]]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}, A]},
        {"prompt": [Q], "completion": [A]},
        {"prompt": "q", "response": "a"},
        {"prompt": "q", "text": "a"},
        {"text": "q", "response": "a"},
        {"question": "q", "answer": "a"},
        {"problem": "q", "solution": "a", "answer": "a"},
        {"input": "q", "output": "a"},
        {"user": "q", "assistant": "a"},
        {"instruction": "q", "input": "", "output": "a"},
        {"instruction": "q", "context": "", "response": "a"},
        {"prompt": "q", "response": "a", "context": [128006, 882]},  # Ollama's
        {"request": {"messages": [Q]}, "response": {"choices": [{"index": 0, "message": A}]}},
        {"body": {"messages": [Q]}, "response": {"body": {"choices": [{"message": A}]}}},
        {"request": {"body": json.dumps({"messages": [Q]})},
         "response": json.dumps({"choices": [{"message": A}]})},
        {"request": {"prompt": "q"}, "response": {"choices": [{"index": 0, "text": "a"}]}},
        {"messages": [Q], "choices": [{"message": A}]},
        {"request": "q", "response": {"output": [{"role": "assistant", "content": "a"}]}},
        {"request": {"contents": [{"role": "user", "parts": [{"text": "q"}]}]},
         "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": "a"}]}}]}},
    ],
)  # fmt: skip
def test_a_question_and_its_answer_in_any_layout(record):
    (found,) = read(record)
    assert [(m["role"], m["content"]) for m in found.messages] == [
        ("user", "q"),
        ("assistant", "a"),
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"prompt": "q", "messages": [Q, A], "chosen": [Q, A], "rejected": [Q, B]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": A, "rejected": B},
        {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
        {"messages": [Q], "response": {"choices": [{"message": A}, {"message": B}]}},
        {"question": "q", "responses": ["a", "b"]},
    ],
)
def test_rival_replies_each_make_a_chat(record):
    assert read(record) == [chat(Q, A), chat(Q, B)]


@pytest.mark.parametrize(
    ("record", "documents"),
    [
        ({"prompt": "q ->", "completion": " a"}, ["q -> a"]),
        ({"prompt": "q", "completion": "a"}, ["q\na"]),
        ({"prompt": "q"}, ["q"]),
        ({"chosen": "one", "rejected": "two"}, ["one", "two"]),
        ({"instruction": "q", "output": "a", "text": "# q\n# a"}, ["# q\n# a"]),
        ({"text": "q", "messages": [Q, {"role": "assistant", "reasoning": "why"}]},
         [chat(Q, {"role": "assistant", "content": "", "reasoning_content": "why"})]),
        ({"text": ["one", "two"]}, ["one\ntwo"]),
        ({"sequence": "MKT", "value": 3}, ["MKT"]),
        ({"role": "assistant", "content": "a", "reasoning": "why"}, ["why\na"]),
        ({"messages": [{"content": "a"}, {"content": "b"}]}, ["a\nb"]),
        ({"text": "b \ud83d"}, ["b ?"]),
        ({"text": None, "id": 1}, [""]),
        ({"instruction": "q", "output": 4}, [Chat.of(("user", "q"), ("assistant", "4"))]),
        ({"system": "s", "conversations": [Q, A]}, [chat(S, Q, A)]),
        ({"system": "s", "messages": [S, Q, A]}, [chat(S, Q, A)]),
        ({"history": [["q", "a"]], "instruction": "r", "output": "b"},
         [chat(Q, A, {"role": "user", "content": "r"}, B)]),
        ({"history": [["q or r", "a"]], "instruction": "r", "output": "a"},
         [Chat.of(("user", "q or r"), ("assistant", "a"), ("user", "r"), ("assistant", "a"))]),
        ({"question": "q", "choices": ["x", "y"], "answer": 0},
         [Chat.of(("user", "q\nx\ny"), ("assistant", "0"))]),
        ({"prompt": "q", "response": '{"content": "a", "title": "t"}'},
         [Chat.of(("user", "q"), ("assistant", '{"content": "a", "title": "t"}'))]),
        ({"messages": [Q, {"role": "assistant", "utterance": "in its own key"}]},
         [Chat.of(("user", "q"), ("assistant", "in its own key"))]),
        ({"messages": [Q], "documents": ["d"], "chat_template_kwargs": {"x": 1}},
         [chat(Q, documents=({"text": "d"},), options={"x": 1})]),
    ],
)  # fmt: skip
def test_other_layouts(record, documents):
    assert read(record) == documents


def called(arguments):
    return {"type": "function", "function": {"name": "look", "arguments": arguments}}


TOOL_CHATS = {
    "openai": {
        "tools": [TOOL],
        "messages": [
            S,
            Q,
            {"role": "assistant", "content": None, "reasoning": "why", "reasoning_content": "why",
             "tool_calls": [called('{"for": "x"}')]},
            RESULT,
            A,
        ],
    },
    "columns of JSON": {
        "tools": json.dumps([TOOL]),
        "messages": [
            S,
            Q,
            {"role": "assistant", "thinking": "why", "tool_calls": json.dumps([CALL])},
            RESULT,
            A,
        ],
    },
    "functions": {
        "functions": [FUNCTION],
        "messages": [
            S,
            Q,
            {"role": "assistant", "reasoning": "why", "function_call": CALL["function"]},
            {"role": "function", "content": "found"},
            A,
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": "s", "cache_control": {"type": "ephemeral"}}],
        "tools": [{"name": "look", "description": "Looks it up",
                   "input_schema": {"type": "object"}}],
        "messages": [
            Q,
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "why", "signature": "abc"},
                {"type": "tool_use", "name": "look", "input": {"for": "x"}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "content": [{"type": "text", "text": "found"}]}
            ]},
        ],
        "response": {"role": "assistant", "content": [{"type": "text", "text": "a"}]},
    },
    "responses": {
        "instructions": "s",
        "tools": [{"type": "function", **FUNCTION}],
        "input": [
            Q,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "why"}]},
            {"type": "function_call", "name": "look", "arguments": '{"for": "x"}'},
            {"type": "function_call_output", "output": "found"},
        ],
        "output": [{"role": "assistant", "content": [{"type": "output_text", "text": "a"}]}],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "s"}]},
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            {"role": "user", "parts": [{"text": "q"}]},
            {"role": "model", "parts": [
                {"text": "why", "thought": True},
                {"functionCall": {"name": "look", "args": {"for": "x"}}},
            ]},
            {"role": "user", "parts": [{"functionResponse": {"response": "found"}}]},
            {"role": "model", "parts": [{"text": "a"}]},
        ],
    },
    "sharegpt": {
        "system": "s",
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": "q"},
            {"from": "function_call", "value": json.dumps(CALL["function"]), "thought": "why"},
            {"from": "observation", "value": "found"},
            {"from": "gpt", "value": "a"},
        ],
    },
}  # fmt: skip


@pytest.mark.parametrize("api", TOOL_CHATS)
def test_tools_calls_results_and_reasoning_of_any_api(api):
    calling = {"role": "assistant", "content": "", "reasoning_content": "why", "tool_calls": [CALL]}
    assert read(TOOL_CHATS[api]) == [chat(S, Q, calling, RESULT, A, tools=(TOOL,))]


def test_a_message_keeps_its_other_keys_and_arguments_that_are_no_json():
    reply = {"role": "assistant", "name": "bot", "tool_calls": [called('{"cut') | {"id": "7"}]}
    assert read([Q, reply]) == [chat(Q, reply | {"content": ""})]


def test_reasoning_beside_a_reply_joins_it():
    record = {"question": "q", "reasoning": "why", "answer": "a"}
    assert read(record) == [chat(Q, A | {"reasoning_content": "why"})]


def test_as_plain_text_a_chat_has_all_its_words():
    (found,) = read(TOOL_CHATS["openai"])
    lines = [json.dumps(TOOL), "s", "q", "why", json.dumps(CALL["function"]), "found", "a"]
    assert str(found).split("\n") == lines


def test_what_is_not_read_is_noted():
    tally = Tally()
    asked = {"role": "user", "content": [{"type": "image_url"}, "q"], "aside": "some words"}
    record = {"request": {"messages": [asked], "note": "more words"}, "url": "https://a.b/c"}
    read(record | {"response": {"error": {"message": "too busy"}}}, tally=tally)
    assert list(tally.fields) == ["request.messages", "response"]
    assert list(tally.unread_fields) == ["a message's aside", "request.note"]
    assert tally.skipped == {"attachment (not text)": 1, "response (an error)": 1}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"id": 1, "doc": {"body": "some words"}}, "it has doc.body, id: name those"),
        ({"text": 7}, "no field is known to hold its text"),
        ({"text": "", "body": LONG}, "it has body, text"),
        ({"text": "one", "content": "two"}, "text and content hold different texts"),
        ({"text": "other", "question": "q", "answer": "a"}, "text and question and answer hold"),
        ({"prompt": "q", "gold": LONG}, "give --corpus-field user=prompt,assistant=gold"),
        ({"messages": [Q], "gold": LONG}, "user=messages,assistant=gold"),
    ],
)
def test_an_unclear_record_names_its_fields_and_the_option(record, message):
    with pytest.raises(InputError, match=message) as raised:
        read(record)
    assert "--corpus-field" in str(raised.value)


RECORD = {
    "text": "not this",
    "Body": "b",
    "a.b": "dotted",
    "log": json.dumps({"chat": [Q, A], "docs": [{"t": "one"}, {"t": "two"}]}),
    "pair": {"prompt": "q", "response": "a"},
}


@pytest.mark.parametrize(
    ("field", "documents"),
    [
        ("body", ["b"]),
        ("a.b", ["dotted"]),
        ("Body, a.b", ["b\n\ndotted"]),
        ("log.chat", [chat(Q, A)]),
        ("log.docs.t", ["one\n\ntwo"]),
        ("log.docs.1.t", ["two"]),
        ("pair", [chat(Q, A)]),
        ("user=pair.prompt,assistant=Body", [chat(Q, B)]),
        ("absent", []),
    ],
)
def test_a_named_field(field, documents):
    assert read(RECORD, field) == documents


def test_a_named_chat_keeps_its_records_tools():
    assert read({"log": [Q], "tools": [TOOL]}, "log") == [chat(Q, tools=(TOOL,))]


def test_an_unknown_role_for_a_field_is_refused():
    with pytest.raises(InputError, match=r"ROLE is one of .*not 'boss=x'"):
        read(RECORD, "boss=x")


def as_events(chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


@pytest.mark.parametrize("logged", [list, json.dumps, as_events])
def test_a_streamed_reply_is_put_together(logged):
    pieces = [{"name": "look"}, {"arguments": '{"for": '}, {"arguments": '"x"}'}]
    deltas = [
        {"role": "assistant", "content": None, "reasoning_content": "wh"},
        {"reasoning_content": "y", "content": "caf"},
        {"content": "é\n!"},
        *({"tool_calls": [{"index": 0, "function": piece}]} for piece in pieces),
        {},
    ]
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices.insert(1, {"index": 1, "delta": {"content": "b"}})
    chunks = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": {}}]
    reply = A | {"content": "café\n!", "reasoning_content": "why", "tool_calls": [CALL]}
    assert read({"messages": [Q], "response": logged(chunks)}) == [chat(Q, reply), chat(Q, B)]


def test_calls_and_their_plans_as_bedrock_and_cohere_write_them():
    call = {"toolUse": {"name": "look", "input": {"for": "x"}}}
    result = {"toolResult": {"content": [{"text": "found"}]}}
    turns = [A | {"content": [call], "tool_plan": "why"}, Q | {"content": [result]}]
    reply = A | {"content": "", "reasoning_content": "why", "tool_calls": [CALL]}
    assert read({"messages": [Q, *turns]}) == [chat(Q, reply, RESULT)]
