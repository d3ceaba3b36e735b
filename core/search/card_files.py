"""Where a checkpoint's model card goes: with the checkpoint, or to an export."""

import asyncio
from pathlib import Path

from mpconsole.core.files.walking import EXPERIMENTS
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.checkpoint_folder import add_card
from mpconsole.core.measure.provenance import licence_of
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.kind import CARD
from mpconsole.core.runs.outputs import CARD_NAME
from mpconsole.core.runs.report.writing import page_text
from mpconsole.core.runs.results import state_at_end
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.user_files import replace_file
from mpconsole.core.search import facts
from mpconsole.core.search.follow_up import measured_by
from mpconsole.core.search.paths import card_beside
from mpconsole.core.search.report.card import Subject, card_page

_BESIDE = facts.Fact("card", str)  # the path of a card that is a file of its own


async def write_card(run: Run, ended: Ended) -> None:
    """For the checkpoint that the run has written, if any. Call it last, with how the run ends."""
    state = state_at_end(run.state, ended)
    if not (facts.CHECKPOINT.of(state) and (subject := _subject(state))):
        return
    path = card_beside(subject.path) if subject.is_gguf else subject.path / CARD_NAME
    card = await asyncio.to_thread(_card, subject, path)
    notes = list(card.notes)
    if subject.is_gguf:
        replace_file(run.folder, path, card.text)
        _BESIDE.note(run, str(path))
    else:
        digest = subject.checkpoint.digest
        notes += await asyncio.to_thread(add_card, subject.path, card.text, digest)
    for note in notes:
        run.warn(note)


def card_files(state: RunState) -> dict[str, Path]:
    """For `Kind.files`. A card in a folder is part of that."""
    path = _BESIDE.of(state)
    return {CARD: Path(path)} if path else {}


def card_formats(state: RunState) -> dict[str, Path]:
    """Not with the checkpoint, which may be someone else's, or hold other weights by now."""
    if (subject := _subject(state)) is None:
        return {}
    cards, path = Path(state.values["workdir"]) / EXPERIMENTS / "cards", subject.path
    if subject.is_gguf:
        return {CARD: cards / card_beside(path).name}
    return {CARD: cards / f"{subject.plan.inventory.name}-run-{state.id}" / CARD_NAME}


def card_export(state: RunState, to: Path) -> list[ExportFile]:
    subject = _subject(state)
    assert subject
    return [_card(subject, to)]


def _subject(state: RunState) -> Subject | None:
    checkpoint = facts.GIVEN_CHECKPOINT.of(state) or facts.CHECKPOINT.of(state)
    if not (checkpoint and state.status in ("done", "unmet") and (found := measured_by(state))):
        return None
    return Subject(state, *found, checkpoint)


def _card(subject: Subject, to: Path) -> ExportFile:
    inventory = subject.plan.inventory
    licence = licence_of(inventory.model, inventory.revision)
    text = page_text(card_page(subject, licence or {}), to)
    if licence is None:
        unknown = f"the hub could not be asked for the licence of {inventory.model}"
        return ExportFile(to, text, (f"{unknown}: add it to {to} before you publish that",))
    return ExportFile(to, text)
