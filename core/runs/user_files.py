"""Writing over the user's files so that they can always have them back."""

import filecmp
import glob
import hashlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from mpconsole.core.files.writing import ExportFile, check_writable, replacing, write_atomically
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.inputs import (
    Input,
    check_destination,
    check_destinations,
    never_lent,
    stored_inputs,
)
from mpconsole.core.runs.replaced import (
    copy_to_home,
    copy_to_run,
    is_users,
    note_replaced,
    note_written,
    replaced_notice,
    replacements,
)
from mpconsole.core.runs.upgrade import old_ledger, upgraded_loans


class _Loan(msgspec.Struct):
    original: str | None  # its copy in the run's folder; None if there was no file of theirs
    ours: list[str]  # digests of our last two writes: a kill may fall between note and write
    content: bytes | None  # the original itself, since the run's folder may be deleted


# This process's loans, which outlast even the home.
_held: dict[RunFolder, dict[str, _Loan]] = {}


def replace_file(folder: RunFolder, path: Path, content: str | bytes) -> list[str]:
    """Write for good, but never over one of the run's inputs.

    A file of the user's that was there is kept in the run's folder, and named in its warnings.
    Returns that warning, if there is one.
    """
    data = content.encode() if isinstance(content, str) else content
    check_destination(path, stored_inputs(folder))
    copy = copy_to_run(folder, path) if is_users(path) and not _holds(path, data) else None
    write_atomically(path, data)
    note_written(folder, path)
    if copy is None:
        return []
    note_replaced(folder, path, copy)
    return [replaced_notice(path, copy)]


def move_into_place(folder: RunFolder, finished: Path, path: Path) -> None:
    """As `replace_file`, for a file too large for memory, which is on the same disk."""
    check_destination(path, stored_inputs(folder))
    differs = is_users(path) and not filecmp.cmp(path, finished, shallow=False)
    copy = copy_to_run(folder, path) if differs else None
    if copy:
        note_replaced(folder, path, copy)
    with replacing(path) as temporary:
        finished.rename(temporary)
    note_written(folder, path)


def write_files(files: Sequence[ExportFile], inputs: Sequence[Input] = ()) -> list[str]:
    """As `replace_file`, for a command that is no run. All are checked before any is written."""
    check_destinations([file.path for file in files], inputs)
    for file in files:
        check_writable(file.path)
    notices = []
    for file in files:
        if is_users(file.path) and not _holds(file.path, file.text.encode()):
            notices.append(replaced_notice(file.path, copy_to_home(file.path)))
        write_atomically(file.path, file.text)
    return notices


def borrow_file(folder: RunFolder, path: Path, content: str) -> None:
    """Write for now: unless the run ends with a result, `settle_files` undoes it."""
    check_destination(path, never_lent(stored_inputs(folder)))
    loans = _held[folder] = _loans(folder)
    loan, present = loans.get(str(path)), _content(path)
    if loan is None or _digest(present) not in loan.ours:  # the user's own, or edited meanwhile
        loan = _Loan(copy_to_run(folder, path).name if is_users(path) else None, [], present)
    last = [digest for digest in loan.ours if digest == _digest(present)][:1]
    loans[str(path)] = msgspec.structs.replace(loan, ours=[*last, _digest(content.encode())])
    folder.ledger.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomically(folder.ledger, msgspec.json.encode(loans))
    write_atomically(path, content)


def settle_files(folder: RunFolder, *, keep: bool) -> None:
    """End all loans. A file that no longer holds our last write is the user's, and stays."""
    loans = _loans(folder)
    _end_loans(folder, loans, keep=keep)
    _account_for_copies(folder, loans)
    _held.pop(folder, None)
    for ledger in _ledgers(folder):
        ledger.unlink(missing_ok=True)


def give_back_from_memory(folder: RunFolder) -> None:
    """For a runner whose id has gone to another run, and with it the ledger's place."""
    _end_loans(folder, _held.pop(folder, {}), keep=False)


def remove_torn_writes(path: Path) -> None:
    """What a kill left of a write to this file. Only for a caller that has it to itself."""
    path = path.resolve()
    for torn in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        torn.unlink(missing_ok=True)


def _end_loans(folder: RunFolder, loans: dict[str, _Loan], *, keep: bool) -> None:
    for name, loan in loans.items():
        path = Path(name).resolve()
        remove_torn_writes(path)
        if _digest(_content(path)) not in loan.ours:
            continue
        if keep:
            note_written(folder, path)
        elif loan.content is None:
            path.unlink()
        else:
            write_atomically(path, loan.content)


def _account_for_copies(folder: RunFolder, loans: dict[str, _Loan]) -> None:
    """The user is told of each file that they do not have back. The other copies are not needed."""
    copies = {
        name: folder.replaced / loan.original for name, loan in loans.items() if loan.original
    }
    for name, copy in copies.items():
        if copy.exists() and _content(Path(name)) != _content(copy):
            note_replaced(folder, Path(name), copy)
    for copy in set(copies.values()) - replacements(folder).keys():
        copy.unlink(missing_ok=True)


def _ledgers(folder: RunFolder) -> tuple[Path, Path]:
    return folder.ledger, old_ledger(folder.path)


def _loans(folder: RunFolder) -> dict[str, _Loan]:
    if folder in _held:
        return _held[folder]
    stored = next(filter(None, map(_content, _ledgers(folder))), b"{}")
    loans = upgraded_loans(msgspec.json.decode(stored), folder.replaced)
    return msgspec.convert(loans, dict[str, _Loan])


def _holds(path: Path, data: bytes) -> bool:
    return path.stat().st_size == len(data) and path.read_bytes() == data


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _digest(content: bytes | None) -> str:
    return "" if content is None else hashlib.sha256(content).hexdigest()
