import bz2
import gzip
import json
import lzma
import sys
import tracemalloc

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.measure import corpus
from mpconsole.core.measure.corpus import (
    check_corpus,
    corpus_digest,
    corpus_source,
    read_corpus,
    read_verbatim,
)
from mpconsole.core.measure.text import data_sets
from mpconsole.core.measure.text.chats import Chat

ASKED = Chat.of(("user", "a"), ("assistant", "b"))
MESSAGES = json.dumps(ASKED.messages)
LONG = "MKTAYIAKQRQISFVKSHFSRQ"
LINES = '{"text": "a"}\n{"text": "b"}\n'


@pytest.fixture
def saved(tmp_path):
    def save(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        return str(path)

    return save


def read(path, field=""):
    """Its documents, and what is said of them."""
    found = read_corpus(str(path), field)
    tally = found.new_tally()
    return tuple(found.stream(tally)), tally.intake("it")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "documents"),
    [
        ("a.txt", "Café\r\nau lait", ("Café\nau lait",)),
        ("a.md", "> quoted\nprose that goes on", ("> quoted\nprose that goes on",)),
        ("a.JSONL", '{"id": 1, "Text": "a"}\r\n\r\n"b"\r\n', ("a", "b")),
        ("a.json", '{"text": "a"}\n{"content": "b"}', ("a", "b")),
        ("a.log", LINES, ("a", "b")),
        ("a.json", '[\n {"text": "a"},\n "b"\n]', ("a", "b")),
        ("a.jsonl", '[{"text": "a"}, "b"]', ("a", "b")),
        ("a.json", '{\n "text": "a"\n}\n{\n "text": "b"\n}', ("a", "b")),
        ("a.json", '{"version": 1, "data": [{"text": "a"}, {"text": "b"}]}', ("a", "b")),
        ("a.json", '{"id": {"0": 7, "1": 8}, "text": {"0": "a", "1": "b"}}', ("a", "b")),
        ("a.json", '{"question": ["a", "a"], "answer": ["b", "b"]}', (ASKED, ASKED)),
        ("a.jsonl", '{"text": "a"}\n\ufeff{"text": "b"}', ("a", "b")),
        ("a.jsonl", '{"text": "a\u2028b"}', ("a\u2028b",)),
        ("a.jsonl", f"{MESSAGES}\n{MESSAGES}", (ASKED, ASKED)),
        ("a.json", f"[{MESSAGES}]", (ASKED,)),
        ("a.csv", 'id,text\r\n1,"a, ""b""\r\nc"\r\n\r\n,\r\n2,d', ('a, "b"\nc', "d")),
        ("a.csv", "My texts\n\nid;Text\n1;a, b\nid;Text\n2;c", ("a, b", "c")),
        ("a.csv", "text\na, b; c", ("a, b; c",)),
        ("a.tsv", "question\tanswer\na\tb", (ASKED,)),
        ("a.fa", "; note\n>one\nmk t\r\nAY*\n\n>two\nGG", ("MKTAY", "GG")),
        ("proteins.txt", f">one\n{LONG}\n", (LONG,)),
    ],
)
def test_files_as_people_save_them(saved, name, text, documents, encoding):
    assert read_corpus(saved(name, text, encoding)).documents == documents


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "is empty"),
        ("a.jsonl", '{"text": "a', "is empty, and skipped 1 cut last line"),
        ("a.txt", "PK\x03\x04\x00\x00", "not a text file"),
        ("a.txt", b"a\n" * 50_000 + b"caf\xe9 au lait", "line 50001: not valid UTF-8"),
        ("a.jsonl", LINES.encode() + b'{"text": "caf\xe9"}', "line 3: not valid UTF-8"),
        ("a.jsonl", f'{LINES}{{"text": "cu\n{LINES}', r"a\.jsonl, line 3, .*not valid JSON"),
        ("a.jsonl", f'{LINES}{{"text":\n{{"text": "c"}}', "lines 3 to 4: not valid JSON"),
        ("a.jsonl", f"{LINES}{{'text': 'c'}}\n", "line 3, .*not valid JSON"),
        ("a.jsonl", f"{LINES}Killed", "line 3, .*not valid JSON"),
        ("a.json", '[{"text": "a"},', "this list is never closed"),
        ("a.jsonl", f'{LINES}{{"body": "b"}}', "line 3: no field .* it has body: .*--corpus-field"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "'text' appears twice"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "nested too deeply"),
        ("a.csv", "id,body\n1,a", "line 2: no field .* it has id, body"),
        ("a.csv", "id,text\n1,a, b", "line 2: more cells than the header"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: not a valid table"),
        ("a.fasta", "MKT\n", "line 1: FASTA starts with"),
        ("a.fasta", ">one\nMK7\n", "line 2: '7' is not"),
        ("a.parquet", b"PAR1 and no more", "damaged or incomplete Parquet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_corpus_names_the_place(saved, name, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(name, content))


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_a_last_line_is_left_out_and_counted_wherever_it_is_cut(saved, ending):
    last = json.dumps(
        {"messages": [{"role": "user", "content": "né\n"}], "ok": True}, ensure_ascii=False
    )
    for length in range(1, len(last.encode())):
        cut = last.encode()[:length]
        if not (ending and cut.endswith(b"}")):  # which reads as a whole line with a fault
            documents, intake = read(saved("a.jsonl", LINES.encode() + cut + ending))
            assert (documents, intake.skipped) == (("a", "b"), {"cut last line": 1})


def zstd(data):
    import pyarrow

    return pyarrow.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [(".gz", gzip.compress), (".BZ2", bz2.compress), (".xz", lzma.compress), (".zst", zstd)],
)
def test_a_compressed_file_is_read_by_its_inner_suffix(saved, suffix, compress):
    packed = compress(LINES.encode())
    assert read(saved(f"a.json{suffix}", packed * 2))[0] == ("a", "b", "a", "b")
    with pytest.raises(InputError, match="damaged or incomplete"):
        read(saved(f"a.json{suffix}", packed[:-9]))


ROWS = [
    {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
    {"messages": [{"role": "user", "content": "c", "name": "me"}]},
]


def test_parquet_and_a_saved_data_set(tmp_path):
    import datasets

    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "a.parquet")
    table.save_to_disk(tmp_path / "saved")
    for path in ("a.parquet", "saved"):
        assert read(tmp_path / path)[0] == tuple(Chat(tuple(row["messages"])) for row in ROWS)


@pytest.fixture
def hub(tmp_path, saved, monkeypatch):
    """`datasets` itself, with a folder in place of the hub."""
    import datasets

    for shard in "ab":
        lines = (json.dumps({"text": f"{shard}{n}"}) + "\n" for n in range(5))
        saved(f"hub/some/set/train-{shard}.jsonl", "".join(lines))
    saved("hub/some/set/test.jsonl", LINES)
    load = datasets.load_dataset

    def load_local(name, *args, **options):
        assert options["streaming"]
        return load(str(tmp_path / "hub" / name), *args, cache_dir=tmp_path / "hf", **options)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_local)


def test_a_data_set_of_the_hub_is_fetched_once(hub, tmp_path):
    assert read("some/set::test")[0] == ("a", "b")
    (tmp_path / "hub/some/set/test.jsonl").write_text('{"text": "new"}')
    assert read("some/set::test")[0] == ("a", "b")
    with pytest.raises(InputError, match="no split dev: give some/set::SPLIT, with one of train"):
        read("some/set::dev")
    with pytest.raises(InputError, match="no file some/other, and no such data set"):
        read("some/other")


def test_a_long_data_set_is_read_from_the_start_of_several_shards(hub, monkeypatch):
    monkeypatch.setattr(data_sets, "HUB_CHARACTERS", 60)
    documents, intake = read("some/set")
    assert documents == ("a0", "a1", "b0", "b1")
    assert "1 data set end" in intake.skipped_text


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.zst", "some/set"])
def test_without_the_extra_one_line_says_how_to_get_it(saved, monkeypatch, name):
    for module in ("datasets", "pyarrow", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=r"pip install 'mpconsole\[datasets\]'"):
        read(name if "/" in name else saved(name, "x"))


def test_a_name_is_the_hubs_only_if_it_cannot_be_a_path(tmp_path, saved):
    saved("data/a.txt", "a")
    for name in ("allenai/c4:en:validation", "some/set-v1.5"):
        assert corpus_source(name, str(tmp_path)) == name
    for name in ("data/mistyped", "absent/a.jsonl", "absent/a.gz", "absent", "a/b/c"):
        assert corpus_source(name, str(tmp_path)) == str(tmp_path / name)


def test_a_folder_is_read_at_any_depth_and_says_what_it_skipped(saved, tmp_path):
    files = {
        "b/deep/licences.jsonl.gz": gzip.compress(b'{"text": "b"}\n{"text": ""}\n{"text": "cu'),
        "a.txt": "a",
        ".git/config": "hidden",
        "._a.txt": b"\0\5",
        "README.md": "About this data",
        "dataset_info.json": '{"description": "About it"}',
        "paper.pdf": b"%PDF-1.7\n%\xe2\xe3\xcf\xd3",
        "plot.png": b"\x89PNG",
    }
    for name, content in files.items():
        saved(f"texts/{name}", content)
    saved("elsewhere/c.py", "c")
    (tmp_path / "texts/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "texts/loop").symlink_to(tmp_path / "texts")
    documents, intake = read(tmp_path / "texts")
    assert documents == ("a", "b", "", "c")
    assert str(intake) == (
        "read it: 3 records in 3 files, from text; skipped 2 hidden names, 1 file (a README or a "
        "licence), 1 .pdf file (not text), 1 image, 1 empty record, 1 cut last line, "
        "1 .json file (with no known text field)"
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "a", "b.txt": b"caf\xe9"}, r"b\.txt, line 1: not valid UTF-8"),
        ({"a.txt": "a", "b.json": '[{"body": "b"}, {"body": "c"}]'}, "item 1: no field"),
        ({"a.json": '{"body": "b"}', "b.json": '{"body": "c"}'}, r"a\.json, line 1: no field"),
        ({"a.txt": "a", "b.fa": ">b\nMKT"}, "both FASTA and other text"),
        ({"a.png": b"\x89PNG"}, "holds only images"),
        ({".hidden": "a"}, "is empty, and skipped 1 hidden name"),
    ],
)
def test_a_folder_that_will_not_do(saved, tmp_path, files, message):
    for name, content in files.items():
        saved(f"texts/{name}", content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "texts")


def test_a_named_field_counts_the_records_without_it(saved):
    path = saved("a.jsonl", '{"doc": {"body": "a"}, "text": "x"}\n{"text": "y"}')
    documents, intake = read(path, "doc.body")
    assert (documents, intake.skipped) == (("a",), {"record (without the --corpus-field)": 1})
    assert read(saved("a.csv", "Title\nid;body\n1;a, b"), "body")[0] == ("a, b",)
    with pytest.raises(InputError, match=r"no record has the --corpus-field bdy; .* doc\.body"):
        read(path, "text,bdy")
    with pytest.raises(InputError, match="no records with fields: leave out --corpus-field"):
        read(saved("a.txt", "a"), "body")


RECORD = json.dumps({"text": "some words " * 400})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("one-line.txt.gz", lambda: "some words " * 800_000),
        ("one-line.json.gz", lambda: f"[{', '.join([RECORD] * 2000)}]"),
        ("lines.jsonl.gz", lambda: f"{RECORD}\n" * 2000),
    ],
)
def test_a_large_corpus_is_never_held(saved, name, content):
    found = read_corpus(saved(name, gzip.compress(content().encode(), 1)))
    tracemalloc.start()
    try:
        characters = sum(map(len, found.stream()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert characters == 8_800_000
    assert peak < 1_500_000


def test_a_record_may_be_as_long_as_the_memory_allows(saved):
    path = saved("log", f'{{"text": "{"a" * 200_000}"}}\n{LINES}')
    assert read(path)[0] == ("a" * 200_000, "a", "b")
    for long in (path, saved("a.csv", "text\n" + "a" * 200_000)):
        with pytest.raises(InputError, match=r"line \d: one record is over 100,000 .* --memory"):
            check_corpus(long, memory=25_600_000)


def test_of_an_enormous_corpus_each_file_has_its_share(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MOST_CHARACTERS", 10)
    for name in "ab":
        saved(f"texts/{name}.jsonl", f'"{name * 3}"\n' * 9)
    documents, intake = read(tmp_path / "texts")
    assert (documents, intake.records) == (("aaa", "aaa", "bbb", "bbb"), 4)
    assert "2 file ends" in intake.skipped_text


def test_the_first_check_reads_only_the_start(saved):
    check_corpus(saved("a.jsonl", f"{LINES * 200}broken\n{LINES}"))
    with pytest.raises(InputError, match="line 3"):
        check_corpus(saved("a.jsonl", f"{LINES}broken\n{LINES}"))


def test_verbatim_text_keeps_its_byte_order_mark(saved):
    assert read_verbatim(read_corpus(saved("a.txt", "a\r\nb", "utf-8-sig")), 9) == "\ufeffa\nb"
    assert read_verbatim(read_corpus(saved("a.txt", "a\r\nb")), 2) == "a\n"


def test_the_default_text_ships():
    assert sum(map(len, read_corpus("").documents)) > 100_000


def test_the_digest_follows_content_and_not_place(saved, tmp_path):
    digest = corpus_digest(saved("a.txt", "same"))
    assert digest == corpus_digest(saved("b.txt", "same")) != corpus_digest(saved("a.txt", "new"))
    digests = []
    for name, text in (("a.txt", "one"), ("a.txt", "two"), ("deep/b.txt", "two"), (".c", "")):
        saved(f"texts/{name}", text)
        digests.append(corpus_digest(str(tmp_path / "texts")))
    assert len(set(digests)) == 3
    assert digests[2] == digests[3]
