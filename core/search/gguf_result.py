"""The end of a run for llama.cpp: the check in its programs, and the GGUF file."""

import asyncio
import shutil
from pathlib import Path

from msgspec.structs import replace

from mpconsole.core.errors import RunError
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.llama_cpp import GGUF_NAME
from mpconsole.core.measure.protocol import Rounding
from mpconsole.core.measure.runtime import confirm
from mpconsole.core.precision.gguf import CONVERTER, LLAMA_CPP
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.replaced import is_users
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.user_files import move_into_place
from mpconsole.core.search import facts
from mpconsole.core.search.paths import card_beside, trial_folder


async def check_in_llama_cpp(
    run: Run, emulator: EmulatorClient, plan: Plan, rounding: Rounding | None
) -> None:
    """Raises if its programs are here, and do not bear the emulator out."""
    if (found := await confirm(run, emulator, plan, rounding)) is None:
        run.warn(
            f"{LLAMA_CPP} is not on PATH, so it has not confirmed this result: "
            "`mpconsole doctor` says how to get it"
        )
        return
    facts.CONFIRMATION.note(run, found)
    if not found.agrees:
        advice = f"Convert the model with {CONVERTER}, and give that as --gguf"
        if emulator.setup.gguf:
            advice = f"Check that it runs {emulator.setup.gguf} as transformers runs the model"
        raise RunError(
            f"{LLAMA_CPP} gives KL {found.kl:.4f} where the emulator gives "
            f"{found.emulated_kl:.4f}, on the same tokens. {advice}. "
            "A search with --no-confirm writes the file all the same"
        )


async def write_gguf(
    run: Run, emulator: EmulatorClient, plan: Plan, rounding: Rounding | None, file: Path
) -> None:
    """Beside its place at first, so that an earlier file stays until this one is whole."""
    folder = trial_folder(file)
    try:
        written = await emulator.write_checkpoint(plan, rounding, folder)
        await asyncio.to_thread(move_into_place, run.folder, folder / GGUF_NAME, file)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    # An earlier run's card is untrue from here on, and this run may stop before it writes its own.
    if not is_users(card := card_beside(file)):
        card.unlink(missing_ok=True)
    facts.CHECKPOINT.note(run, replace(written, folder=str(file)))
