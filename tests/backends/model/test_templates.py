import json

import pytest

from mpconsole.backends.model.templates import REARRANGED, UNFIT, Template, survives
from mpconsole.core.measure.text.chats import Chat
from support.tiny_models import byte_tokenizer

TOOL = {"type": "function", "function": {"name": "look", "description": "Looks it up"}}
CALL = {"type": "function", "id": "c1", "function": {"name": "look", "arguments": {"for": "x y"}}}
WRITTEN_CALL = json.dumps(CALL["function"])
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
TOOL_CHAT = Chat(
    (
        {"role": "user", "content": "ask"},
        CALLING,
        {"role": "tool", "content": "found", "tool_call_id": "c1"},
        {"role": "assistant", "content": "I found it"},
    ),
    (TOOL,),
)
THINKING = Chat(
    (
        {"role": "user", "content": "one"},
        {"role": "assistant", "content": "two", "reasoning_content": "early"},
        {"role": "user", "content": "three"},
        {"role": "assistant", "content": "four", "reasoning_content": "late"},
    )
)
TOOLS = (
    "{% for t in tools or [] %}<{{ t.function.name }}: {{ t.function.description }}>{% endfor %}"
)
CALLS = "{% for c in m.tool_calls %}<call {{ c.function | tojson }}>{% endfor %}"
SAID = "[{{ m.role }}]{{ m.content }}"


def each(body, where="true"):
    return f"{{% for m in messages if {where} %}}{body}{{% endfor %}}"


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


def through(source, chat):
    tokenizer = byte_tokenizer(False)
    tokenizer.chat_template = source
    template = Template(tokenizer)
    return template.text(chat), *template.adapted


def test_a_template_that_takes_everything_gets_the_chat_as_it_is():
    assert through(TOOLS + each(SAID + CALLS), TOOL_CHAT) == (
        f"<look: Looks it up>[user]ask[assistant]<call {WRITTEN_CALL}>[tool]found"
        "[assistant]I found it",
    )


def test_tools_go_to_the_template_that_is_for_them():
    sources = {"default": each(SAID), "tool_use": TOOLS + each(SAID + CALLS)}
    assert through(sources, TOOL_CHAT) == through(sources["tool_use"], TOOL_CHAT)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_given_under_each_of_its_names(key):
    source = each(f"{{{{ m.{key} }}}} {{{{ m.content }}}};")
    assert through(source, THINKING) == (" one;early two; three;late four;",)


LAST_THOUGHT = "{% if loop.last or preserve_thinking %}({{ m.reasoning_content }}){% endif %}"
ONLY_LAST = LAST_THOUGHT.replace(" or preserve_thinking", "")
STRIPPED = "{{ m.content.split('</think>')[-1] }};"


@pytest.mark.parametrize(
    ("source", "chat", "text"),
    [
        (each(ONLY_LAST + "{{ m.content }};"), THINKING,
         "one;<think>\nearly\n</think>\n\ntwo;three;(late)four;"),
        (each(ONLY_LAST + STRIPPED), THINKING, "one;early\n\ntwo;three;(late)four;"),
        (each(STRIPPED), Chat.of(("user", "one"), ("assistant", "<think>why</think>two")),
         "one;why\n\ntwo;"),
        (each(SAID, "m.role != 'system'"), Chat.of(("system", "be kind"), ("user", "ask")),
         "[user]be kind\n\nask"),
        (each(SAID, "m.role != 'developer'"), Chat.of(("developer", "be kind"), ("user", "ask")),
         "[system]be kind[user]ask"),
        (each(refusing("(m.role == 'user') != loop.index is odd") + SAID),
         Chat.of(("assistant", "hello"), ("user", "one"), ("user", "two")),
         "[user][assistant]hello[user]one\n\ntwo"),
        # The reply repeats the result, so that word is in the text either way.
        (TOOLS + each(SAID + CALLS, "m.role != 'tool'"), TOOL_CHAT,
         f"<look: Looks it up>[user]ask[assistant]<call {WRITTEN_CALL}>[user]found"
         "[assistant]I found it"),
        (each(SAID), TOOL_CHAT,
         f"[system]{json.dumps(TOOL)}[user]ask[assistant]{WRITTEN_CALL}[tool]found"
         "[assistant]I found it"),
        (each(refusing("m.tool_calls and m.tool_calls[1:]") + SAID + CALLS),
         Chat((CALLING | {"tool_calls": [CALL, CALL]},)), f"[assistant]<call {WRITTEN_CALL}>" * 2),
        (each(refusing("m.tool_calls and m.tool_calls[0].id | length != 9") + CALLS),
         Chat((CALLING,)), f"<call {WRITTEN_CALL}>"),
        (each(SAID), Chat(({"role": "user", "content": "ask"},), documents=({"text": "page"},)),
         '[system]{"text": "page"}[user]ask'),
    ],
)  # fmt: skip
def test_what_a_template_would_drop_or_refuse_is_rearranged_and_counted(source, chat, text):
    assert through(source, chat) == (text, REARRANGED)


def test_a_template_that_can_keep_earlier_reasoning_is_asked_to():
    text = "()one;(early)two;()three;(late)four;"
    assert through(each(LAST_THOUGHT + "{{ m.content }};"), THINKING) == (text,)


def test_a_template_may_need_content_as_parts_or_arguments_as_text():
    parts = each("{% for part in m.content %}{{ part.text }};{% endfor %}")
    assert through(parts, Chat.of(("user", "one"), ("assistant", "two"))) == ("one;two;",)
    joining = "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    assert through(each("{{ m.content }}" + joining), Chat((CALLING,))) == ('look{"for": "x y"}',)


@pytest.mark.parametrize("source", [refusing("true"), each("{{ m.content[:2] }}")])
def test_a_chat_that_cannot_come_through_whole_is_plain_text_and_counted(source):
    assert through(source, THINKING) == ("one\nearly\ntwo\nthree\nlate\nfour", UNFIT)


@pytest.mark.parametrize(
    "written", [str.strip, json.dumps, repr, lambda t: t.replace("\n", "\n  ")]
)
def test_words_survive_trimming_escaping_and_indenting(written):
    said = ' Café "北京" 🙂\nnext\tC:\\new \\u0041 '
    assert survives(Chat.of(("user", said)), written(said))
    assert not survives(Chat.of(("user", said)), written(said.replace("北京", "")))
