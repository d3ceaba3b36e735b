"""What `eval --tasks` refuses before a run exists, and how it reads what it takes."""

import re
import shutil
import subprocess
import sys

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.search.tasks import check_tasks
from mpconsole.core.search.tasks.options import read_options
from mpconsole.core.search.tasks.selection import read_selection


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"checkpoint": None}, "mpconsole export RUN"),
        ({"tasks": None, "task_options": "--limit 5"}, "give those too"),
        ({"hosts": "a,b"}, "this host only"),
        ({"tasks": " , "}, "names no task"),
        ({"tasks": "piqa,piqa:2"}, "piqa twice"),
        ({"tasks": "piqa:lots"}, "what piqa may lose must be a number"),
        ({"tasks": "piqa:-1"}, "from 0 to 100"),
        ({"tasks": "piqa,arc_esy"}, "no task 'arc_esy': did you mean 'arc_easy'?"),
        ({"tasks": "mine"}, "a folder as ./mine"),
        ({"tasks": "mine.yaml"}, "no such file or folder"),
        ({"tasks": "./lm_eval"}, "defines no task"),
        ({"task_options": "--include_path nowhere"}, "no such folder"),
        ({"task_options": "limit 5"}, "'limit' is not an option"),
        ({"task_options": "--system_instruction 'Be"}, "no closing quotation"),
        ({"task_options": "--limit 5 --output=x"}, "leave out --output_path"),
        ({"task_options": "-t piqa"}, "leave out --tasks"),
        ({"task_options": "--use_cache db"}, "the other's answers"),
        ({"task_options": "--predict_only"}, "no scores"),
        ({"task_options": "--model"}, "expected one argument"),
        ({"task_options": "--model local-completions"}, "no backend"),
        ({"task_options": "--model_args a=1,pretrained=x"}, "leave out pretrained="),
        ({"task_options": """-a '{"tokenizer": "x"}'"""}, "leave out tokenizer="),
        ({"task_options": "--model_args fast"}, "NAME=VALUE"),
    ],
)
def test_bad_input(desk, settings, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as caught:
        check_tasks(desk.spec(**settings))
    assert "\n" not in str(caught.value)


def test_lm_eval_must_be_there_and_recent(desk):
    check_tasks(desk.spec(tasks="ai2_arc:1.5%,piqa,mmlu_*"))
    desk.install("0.4.2")
    with pytest.raises(InputError, match=r"or later, and .* has 0\.4\.2"):
        check_tasks(desk.spec())
    shutil.rmtree(desk.folder / "lm_eval")
    desk.write("bare", f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    (desk.folder / "bare").chmod(0o755)
    with pytest.raises(InputError, match="bare does not have"):
        check_tasks(desk.spec(python="./bare"))


def test_model_arguments_keep_their_types(desk):
    typed = """--limit 5 -a a=1,b=true,c=[1,2],d=x/y e=None -b 8 --model_args='{"f": "g,h=i"}'"""
    options = read_options(desk.spec(task_options=typed))
    expected = {"a": 1, "b": True, "c": [1, 2], "d": "x/y", "e": None, "f": "g,h=i"}
    assert options.model_arguments == expected
    assert options.others == ("--limit", "5", "-b", "8")


def test_a_folder_gives_its_groups_and_the_tasks_outside_them(desk):
    desk.write("mine/group.yaml", "group: both\ntask: [a, {task: b, num_fewshot: 1}]\n")
    desk.write("mine/a.yaml", "task: a\nprocess_docs: !function utils.process\n")
    desk.write("mine/more/b.yaml", "task: b\n")
    desk.write("mine/c.yaml", "task: c\n")
    desk.write("mine/template.yaml", "test_split: test\n")
    selection = read_selection(desk.spec(tasks="./mine:2,piqa"), None)
    assert selection.tolerances == {"both": 2, "c": 2, "piqa": None}
    assert desk.folder / "mine/more/b.yaml" in selection.local_files


def test_showing_tasks_needs_no_numpy():
    script = "import sys, mpconsole.core.search.tasks; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
