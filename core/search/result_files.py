"""The files that a search leaves: its config, its checkpoint with a card, and its report."""

from itertools import chain
from pathlib import Path

from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.results import report_text, state_at_end
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.user_files import borrow_file, replace_file
from mpconsole.core.search import facts
from mpconsole.core.search.card_files import write_card
from mpconsole.core.search.gguf_result import check_in_llama_cpp, write_gguf
from mpconsole.core.search.paths import (
    config_files,
)
from mpconsole.core.search.preparation import Prepared
from mpconsole.core.search.report.cautions import cautions
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.spec import SearchSpec


async def write_result(spec: SearchSpec, run: Run, prepared: Prepared, plan: Plan) -> None:
    paths = prepared.paths
    files = config_files(spec, plan, Path(paths.config))
    for caution in chain(cautions(SearchResults(run.state)), *(file.notes for file in files)):
        run.warn(caution)
    if paths.checkpoint and plan.target.writes_gguf:
        if spec.emulated and spec.confirm:
            await check_in_llama_cpp(run, prepared.emulator, plan, prepared.rounding)
        await write_gguf(run, prepared.emulator, plan, prepared.rounding, Path(paths.checkpoint))
    elif paths.checkpoint and prepared.rounding:
        folder, name, target = Path(paths.checkpoint), plan.inventory.name, plan.target
        written = await prepared.emulator.write_checkpoint(plan, prepared.rounding, folder)
        facts.CHECKPOINT.note(run, written)
        if target.model_variable and folder.name != name:
            run.warn(
                f"{target.name} picks a model's settings by its folder's name: "
                f"give {target.model_variable} a link named {name} to {folder}"
            )
    # Borrowed, so that the old files come back unless the run's end is in the journal.
    for file in files:
        borrow_file(run.folder, file.path, file.text)
    done, report = Ended(status="done"), Path(paths.report)
    await write_card(run, done)
    replace_file(run.folder, report, report_text(state_at_end(run.state, done), report))
