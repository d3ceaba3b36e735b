import gzip

import pytest

from mpconsole.core.autotune.timings_file import read_timings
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
        "m,dtype,BLOCK_M,TFLOP/s,ms,std,jitter,run,note,,\n8,fp16,16,3,0.5,0,0.1,1,,,\n"
        "8,fp16,16,4,0.5,1,0.2,2,hot,,\n8,fp16,32,,inf,,,1,,,\n64,fp16,32,9,1.25,0,0.3,1,,,\n",
        "ms,m,dtype,BLOCK_M\n0.5,8,fp16,16\ninf,8,fp16,32\n1.25,64,fp16,32\n",
    ],
    ids=["plain", "gzip", "windows", "european", "tabs", "repeats", "statistics", "ms first"],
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
        ("m,BLOCK,ms\n8,2,3\n,2,3\n", "line 3: m is empty"),
        ("m,BLOCK,ms\n8,2,3\n8,,3\n", "line 3: BLOCK is empty"),
        ("m;BLOCK;ms\n4.096;2;3\n", "line 2: is the dot in 4.096"),
        ("m;BLOCK;ms\n1;2;0,5\n2;2;0.25\n3;2;4.096\n", "line 4: is the dot in 4.096"),
        ("m,BLOCK,ms,shared\n1,2,3,512\n1,4,3,1024\n", "is shared, after ms, a field"),
        ("m,BLOCK,ms\n1,16 rows,3\n", "line 2: BLOCK is '16 rows'"),
        ('m,BLOCK,ms\n"16,384",2,3\n', "m is '16,384'"),
        ("m;BLOCK;ms\n4 096;2;3\n", "m is '4 096'"),
    ],
    ids=range(17),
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


def test_beside_decimal_commas_a_dot_groups_thousands(tmp_path):
    file = read(
        tmp_path, "m;BLOCK;p;ms\n4.096;1.024;0,1;0,5\n512;1.024;0,1;1.234,5\n8;16;1;1,250\n"
    )
    assert file.shapes == [{"m": 4096}, {"m": 512}, {"m": 8}]
    assert file.configs == [{"BLOCK": 1024, "p": 0.1}, {"BLOCK": 16, "p": 1}]
    assert file.timings == [{0: 0.5}, {0: 1234.5}, {1: 1.25}]


def test_fields_may_follow_the_times_and_hold_truth_values(tmp_path):
    file = read(
        tmp_path,
        "m,BLOCK,maxnreg,ms,std,DOUBLE,order\n"
        "8,2,,3,0.1,false,row\n8,2,,4,0.1,false,col\n8,2,64.0,5,0.1,TRUE,row\n",
    )
    assert [str(list(config.values())) for config in file.configs] == [
        "[2, None, False, 'row']",
        "[2, None, False, 'col']",
        "[2, 64, True, 'row']",
    ]
    assert file.ignored == ("std",)


def test_headings_in_words_are_read_as_names(tmp_path):
    file = read(tmp_path, 'm,tile,Num Warps,ms\n8,"64,128",4,1.5\n')
    assert file.configs == [{"tile": "64,128", "num_warps": 4}]
