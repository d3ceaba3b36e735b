"""A page as Markdown, or as HTML that is made from the same Markdown."""

import html
from collections.abc import Callable, Iterator
from pathlib import Path
from string import Template

from mpconsole.core.files import markdown
from mpconsole.core.files.documents import to_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.runs.exhibits import Block, Code, Items, Line, Paragraph, Section, Table
from mpconsole.core.runs.report.drawing import drawing_of
from mpconsole.core.runs.report.page import Page
from mpconsole.core.runs.report.svg_chart import svg_chart
from mpconsole.core.runs.report.text_chart import text_chart

_Mask = Callable[[str], str]


def page_text(page: Page, to: Path) -> str:
    """In the form that the file's name asks for."""
    return _html(page) if to.suffix.lower() in (".html", ".htm") else _markdown(page)


def _markdown(page: Page) -> str:
    blocks = list(_opening(page))
    if drawing := drawing_of(page.chart, page.mask):
        blocks.append(markdown.code_block(text_chart(drawing)))
    front_matter = f"---\n{to_yaml(dict(page.front_matter))}---\n\n" if page.front_matter else ""
    return front_matter + "\n\n".join([*blocks, *_parts(page)]) + "\n"


def _html(page: Page) -> str:
    from markdown_it import MarkdownIt  # only an export as HTML pays for it

    render = MarkdownIt("commonmark", {"html": False}).enable("table").render
    drawing = drawing_of(page.chart, page.mask)
    return Template((CONFIGS / "report.html").read_text("utf-8")).substitute(
        title=html.escape(page.mask(page.title)),
        opening=render("\n\n".join(_opening(page))),
        chart=svg_chart(drawing) if drawing else "",
        parts=render("\n\n".join(_parts(page))),
    )


def _opening(page: Page) -> Iterator[str]:
    yield f"# {markdown.plain(page.mask(page.title))}"
    yield from filter(None, (_block(block, page.mask) for block in page.opening))


def _parts(page: Page) -> Iterator[str]:
    for part in page.parts:
        if body := list(filter(None, _body(part, page.mask))):
            yield f"## {markdown.plain(page.mask(part.title[:1].upper() + part.title[1:]))}"
            yield from body


def _body(part: Section | Table, mask: _Mask) -> Iterator[str]:
    if isinstance(part, Section):
        yield from (_block(block, mask) for block in part.blocks)
    elif part.rows:
        yield _line(part.note, mask)
        headings = [_line((heading,), mask) for heading in part.headings]
        rows = ([_line((cell,), mask) for cell in row] for row in part.rows)
        yield "\n".join(markdown.table(headings, rows))


def _block(block: Block, mask: _Mask) -> str:
    if isinstance(block, Paragraph):
        return _line(block.text, mask)
    if isinstance(block, Items):
        return "\n".join(f"- {_line(line, mask)}" for line in block.lines if line)
    return markdown.code_block(mask(block.text)) if block.text else ""


def _line(line: Line, mask: _Mask) -> str:
    if isinstance(line, str):
        return markdown.prose(mask(line))
    return markdown.pieces((mask(piece), isinstance(piece, Code)) for piece in line)
