"""Makes console.svg and console-small.svg: the real console, showing a real search."""

import argparse
import asyncio
import os
import re
import tempfile
from pathlib import Path

from mpconsole.core.measure.models import default_model
from mpconsole.core.runs import control
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.console.app import ConsoleApp

DOCS = Path(__file__).resolve().parent
SIZES = {"console.svg": (160, 48), "console-small.svg": (80, 24)}


async def picture_of(state: RunState, size: tuple[int, int]) -> str:
    os.chdir(state.values["workdir"])
    app = ConsoleApp()
    async with app.run_test(size=size) as pilot:
        await app.main.ready.wait()
        await app.main.show_in_its_tab(state.id, state.kind)
        await pilot.pause(1)
        svg = app.export_screenshot(title="mpconsole")
    svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)
    return re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL)  # so that it fetches nothing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", help="one of your searches; else the default one is run")
    reference = parser.parse_args().run
    with tempfile.TemporaryDirectory() as folder:
        if reference:
            state = control.open_run(reference)
        else:
            os.environ["MPCONSOLE_HOME"] = f"{folder}/home"
            *_, state = control.follow(
                control.start(SearchSpec(model=default_model(), workdir=folder))
            )
        if state.status != "done":
            raise SystemExit(f"run {state.id} is {state.status}: {state.reason}")
        for name, size in SIZES.items():
            (DOCS / name).write_text(asyncio.run(picture_of(state, size)), encoding="utf-8")
            print(DOCS / name)


if __name__ == "__main__":
    main()
