"""Writing over the user's files so that they can always have them back."""

import glob
import hashlib
from pathlib import Path

import msgspec

from mpconsole.core.files.writing import write_atomically
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.upgrade import old_ledger, upgraded_loans


class _Loan(msgspec.Struct):
    original: str | None  # its copy in the run's folder; None if there was no file
    ours: list[str]  # digests of our last two writes: a kill may fall between note and write
    content: bytes | None  # the original itself, since the run's folder may be deleted


# This process's loans, which outlast even the home.
_held: dict[RunFolder, dict[str, _Loan]] = {}


def replace_file(folder: RunFolder, path: Path, content: str | bytes) -> None:
    """Write for good. What was there is kept in the run's folder."""
    data = content.encode() if isinstance(content, str) else content
    if (present := _content(path)) not in (None, data):
        _keep_copy(folder, path, present or b"")
    write_atomically(path, data)


def borrow_file(folder: RunFolder, path: Path, content: str) -> None:
    """Write for now: unless the run ends with a result, `settle_files` undoes it."""
    loans = _held[folder] = _loans(folder)
    loan, present = loans.get(str(path)), _content(path)
    if loan is None or _digest(present) not in loan.ours:  # the user's own, or edited meanwhile
        loan = _Loan(None if present is None else _keep_copy(folder, path, present), [], present)
    last = [digest for digest in loan.ours if digest == _digest(present)][:1]
    loans[str(path)] = msgspec.structs.replace(loan, ours=[*last, _digest(content.encode())])
    folder.ledger.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomically(folder.ledger, msgspec.json.encode(loans))
    write_atomically(path, content)


def settle_files(folder: RunFolder, *, keep: bool) -> None:
    """End all loans. A file that no longer holds our last write is the user's, and stays."""
    _give_back(folder, _loans(folder), keep=keep)
    _held.pop(folder, None)
    for ledger in _ledgers(folder):
        ledger.unlink(missing_ok=True)


def give_back_from_memory(folder: RunFolder) -> None:
    """For a runner whose id has gone to another run, and with it the ledger's place."""
    _give_back(folder, _held.pop(folder, {}), keep=False)


def remove_torn_writes(path: Path) -> None:
    """What a kill left of a write to this file. Only for a caller that has it to itself."""
    path = path.resolve()
    for torn in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        torn.unlink(missing_ok=True)


def _give_back(folder: RunFolder, loans: dict[str, _Loan], *, keep: bool) -> None:
    for name, loan in loans.items():
        path = Path(name).resolve()
        remove_torn_writes(path)
        if keep or _digest(_content(path)) not in loan.ours:
            continue
        if loan.content is None:
            path.unlink()
        else:
            write_atomically(path, loan.content)


def _keep_copy(folder: RunFolder, path: Path, content: bytes) -> str:
    copy, number = folder.replaced / path.name, 1
    while _content(copy) not in (None, content):
        number += 1
        copy = folder.replaced / f"{path.stem}.{number}{path.suffix}"
    write_atomically(copy, content)
    return copy.name


def _ledgers(folder: RunFolder) -> tuple[Path, Path]:
    return folder.ledger, old_ledger(folder.path)


def _loans(folder: RunFolder) -> dict[str, _Loan]:
    if folder in _held:
        return _held[folder]
    stored = next(filter(None, map(_content, _ledgers(folder))), b"{}")
    loans = upgraded_loans(msgspec.json.decode(stored), folder.replaced)
    return msgspec.convert(loans, dict[str, _Loan])


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _digest(content: bytes | None) -> str:
    return "" if content is None else hashlib.sha256(content).hexdigest()
