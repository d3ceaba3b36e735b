"""Whatever a user wrote stays text in the report and in the terminal."""

import shlex
import sys
from html import escape
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from mpconsole.core.files.markdown import code, code_block, plain, table
from mpconsole.core.runs import control, results
from mpconsole.core.search.spec import SearchSpec
from support.commands import mpconsole
from support.console import console
from support.quick_search import ended

TEXTS = [
    *(
        "*.mlp.* and __init__",
        "a `b` ``c``",
        "`",
        "<img src=x onerror=y> <!-- &amp;",
        "a | b \\| c",
    ),
    *("[a](b) ![c](d)", "# a #", "1. a", "- a", "---", "> a", "~~a~~ $b$", "C:\\*", "q_proj <= 3"),
]


def html(markdown):
    return MarkdownIt().enable(["table", "strikethrough"]).render(markdown).replace("\n", "")


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_text(text):
    shown = escape(text, quote=False)
    assert html(f"- {plain(text)}") == f"<ul><li>{shown}</li></ul>"
    assert html(f"# {plain(text)}") == f"<h1>{shown}</h1>"
    assert html(code(text)) == f"<p><code>{shown}</code></p>"
    cells = html("\n".join(table(["a", "b"], [[plain(text), code(text)]])))
    assert f"<td>{shown}</td><td><code>{shown}</code></td>" in cells


def test_lines_and_escapes():
    script = "a\n\n# b\r```\n</pre>\x1b[2J"
    assert html(code_block(script)) == "<pre><code>a# b```&lt;/pre&gt;\\x1b[2J</code></pre>"
    assert html(plain(script)) == "<p>a  # b ``` &lt;/pre&gt;\\x1b[2J</p>"
    assert plain("layers.0.q_proj <= 3 % & more") == "layers.0.q_proj <= 3 % & more"


async def test_a_search_with_a_script_for_its_command(tmp_path):
    script = (
        "import os\n\n# read `the` <b>policy</b> | [/bold]\n"
        'print("PCC:", .999 - .006 * os.environ["VIT_PRECISION"].count("LoFi"))'
    )
    (tmp_path / "<i>`m`.txt").write_text("a.0.attn\na.0.mlp\n")
    spec = SearchSpec(
        workdir=str(tmp_path),
        modules="<i>`m`.txt",
        levels="HiFi4,LoFi",
        env_prefix="VIT",
        command=f"{sys.executable} -S -c {shlex.quote(script)}",
        figure={"_pcc_": r"PCC: (\S+)"},
        require=("_pcc_>=0.99",),
        max_trials=2,
    )
    state = ended(control.start(spec, name="[/bold] [red]x"))
    report = Path(results.document(state)["report"]).read_text()
    page = html(report)
    assert page.count("<h1>") == 1 and not any(tag in page for tag in ("<b>", "<i>", "<em>"))
    *_, fenced = (token for token in MarkdownIt().parse(report) if token.type == "fence")
    assert spec.command in shlex.split(fenced.content)
    assert spec.command in shlex.split(mpconsole("show", 1).stdout.partition("repeat: ")[2])
    async with console("runs", size=(200, 60)) as driven:
        await driven.shows("[/bold] [red]x")
