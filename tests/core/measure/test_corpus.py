import bz2
import json

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.measure.corpus import Chat, corpus_digest, read_corpus, read_verbatim

ASKED = Chat((("user", "a"), ("assistant", "b")))
PARTS = [{"type": "image"}, {"type": "text", "text": "a"}]
MESSAGES = [{"role": "user", "content": PARTS}, {"role": "assistant", "content": "b"}]
TURNS = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
LONG = "MKTAYIAKQRQISFVKSHFSRQ"


def chat(**turns):
    return Chat(tuple(turns.items()))


@pytest.fixture
def saved(tmp_path):
    def save(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "documents"),
    [
        ("a.txt", "Café\r\nau lait", ("Café\nau lait",)),
        ("a.md", "> quoted\nprose that goes on", ("> quoted\nprose that goes on",)),
        ("a.JSONL", '{"id": 1, "Text": "a"}\r\n\r\n"b"\r\n', ("a", "b")),
        ("a.json", '{"text": "a"}\n{"content": "b"}', ("a", "b")),
        ("a.json", '[\n {"text": "a"},\n "b"\n]', ("a", "b")),
        ("a.jsonl", '[\n {"text": "a"},\n "b"\n]', ("a", "b")),
        ("a.jsonl", '{"messages": [{"content": "a"}, {"content": "b"}]}', ("a\nb",)),
        ("a.jsonl", '{"text": "a\u2028b \\ud83d"}', ("a\u2028b ?",)),
        ("a.jsonl", json.dumps({"messages": MESSAGES}), (ASKED,)),
        ("a.json", json.dumps([{"conversations": TURNS}]), (ASKED,)),
        ("a.json", '[{"instruction": "a", "input": "", "output": "b"}]', (ASKED,)),
        ("a.json", '[{"instruction": "a", "context": "", "response": "b"}]', (ASKED,)),
        ("a.jsonl", json.dumps({"text": None, "messages": MESSAGES}), (ASKED,)),
        ("a.jsonl", '{"instruction": "a", "prompt": "b"}\n{"text": null}', ("b", "")),
        ("a.jsonl", '{"instruction": "a", "output": 4}', (chat(user="a", assistant="4"),)),
        (
            "a.jsonl",
            json.dumps({"system": "s", "conversations": TURNS}),
            (chat(system="s", user="a", assistant="b"),),
        ),
        ("a.fa", "; note\n>one\nmk t\r\nAY*\n\n>two\nGG", ("MKTAY", "GG")),
        ("proteins.txt", f">one\n{LONG}\n", (LONG,)),
    ],
)
def test_files_as_people_save_them(saved, name, text, documents, encoding):
    assert read_corpus(saved(name, text, encoding)).documents == documents


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", " \n", "is empty"),
        ("a.txt", "PK\x03\x04\x00\x00", "not a text file"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', r"a\.jsonl, line 2, column 10: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2: expected an object with text"),
        ("a.jsonl", '{"text": 7}', "line 1: expected an object with text"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "appears twice"),
        ("a.fasta", "MKT\n", "line 1: FASTA starts with"),
        ("a.fasta", ">one\nMK7\n", "line 2: '7' is not"),
    ],
)
def test_a_bad_corpus_names_the_place(saved, name, text, message):
    with pytest.raises(InputError, match=message):
        read_corpus(saved(name, text))


def test_bzip2_is_unpacked_and_read_by_its_inner_suffix(tmp_path):
    path = tmp_path / "a.jsonl.bz2"
    path.write_bytes(bz2.compress(b'{"text": "a"}'))
    assert read_corpus(str(path)).documents == ("a",)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged or incomplete"):
        read_corpus(str(path))


def test_bzip2_keeps_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("mpconsole.core.measure.corpus.MAX_TEXT_BYTES", 1000)
    (tmp_path / "a.bz2").write_bytes(bz2.compress(b"a" * 1001))
    with pytest.raises(InputError, match="unpacks to more than"):
        read_corpus(str(tmp_path / "a.bz2"))


def test_verbatim_text_keeps_its_byte_order_mark(saved):
    assert read_verbatim(saved("a.txt", "a\r\nb", "utf-8-sig")) == "\ufeffa\nb"
    assert read_verbatim(saved("a.txt", "a\r\nb")) == "a\nb"


def test_the_default_text_ships():
    assert sum(map(len, read_corpus("").documents)) > 100_000


def test_the_digest_follows_content_and_not_place(saved):
    digest = corpus_digest(saved("a.txt", "same"))
    assert digest == corpus_digest(saved("b.txt", "same")) != corpus_digest(saved("a.txt", "new"))
