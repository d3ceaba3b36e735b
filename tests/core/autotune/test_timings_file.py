import gzip

import pytest

from mpconsole.core.autotune.replay import read_timings
from mpconsole.core.errors import InputError

PLAIN = "m,dtype,BLOCK_M,ms\n8,fp16,16,0.5\n8,fp16,32,inf\n64,fp16,32,1.25\n"


def read(tmp_path, content, *columns):
    path = tmp_path / "timings.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_timings(path, columns)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        gzip.compress(PLAIN.encode()),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        "A100 timings\n\n" + PLAIN.replace(",", ";").replace(".", ",") + ";;;\n",
        PLAIN.replace(",", "\t").replace("ms", "Time (ms)").replace("inf", "NaN"),
        PLAIN + "8,fp16,16,0.4\n8.0,fp16,1.6e1,9\n",
    ],
    ids=["plain", "gzip", "windows", "european", "tabs", "repeats"],
)
def test_files_as_people_save_them(tmp_path, content):
    recording = read(tmp_path, content)
    assert recording.shapes == [{"m": 8, "dtype": "fp16"}, {"m": 64, "dtype": "fp16"}]
    assert recording.configs == [{"BLOCK_M": 16}, {"BLOCK_M": 32}]
    assert recording.timings == [{0: 0.5, 1: None}, {1: 1.25}]


@pytest.mark.parametrize(
    ("header", "asked", "of_shape"),
    [
        ("length,width,tile_x,vector", (), ["length", "width"]),
        ("num_warps,N,other,M", (), ["N", "M"]),
        ("a,c,d,e", ("E", "c"), ["c", "e"]),
    ],
)
def test_which_columns_are_the_shape(tmp_path, header, asked, of_shape):
    assert list(read(tmp_path, f"{header},ms\n1,2,3,4,5\n", *asked).shapes[0]) == of_shape


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("m,BLOCK,us\n1,2,3\n", "an `ms` column"),
        ("a,c,ms\n1,2,3\n", "--shape-columns"),
        ("m,BLOCK,ms\n", "no timings"),
        ("m,BLOCK,ms\n1,2\n", "line 2: 2 cells"),
        ("m,BLOCK,ms\n1,2,fast\n", "line 2: ms must be above 0"),
        ("m;BLOCK;ms\n1;2;1,234\n", "decimal point"),
        ('m,BLOCK,ms\n8,2,3\n"4,096",2,3\n', "m holds numbers, and '4,096'"),
        ("m,m,BLOCK,ms\n1,1,2,3\n", "appears twice"),
        (gzip.compress(PLAIN.encode())[:-12], "damaged gzip"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("m;block (a,b);ms\n1;2;0,5\n", "block (a,b)"),
        ("m,\tblock,\tms\n1,\t2,\t0.5\n", "block"),
        ("m,block;x,ms\t\n1,2,0.5\n", "block;x"),
    ],
)
def test_a_stray_mark_in_the_header_is_not_taken_for_the_delimiter(tmp_path, text, name):
    (path := tmp_path / "timings.csv").write_text(text)
    read = read_timings(path)
    assert (read.shapes, read.configs, read.timings) == ([{"m": 1}], [{name: 2}], [{0: 0.5}])
