"""What an export would write, so that it can be previewed before it is."""

import difflib
from dataclasses import dataclass
from pathlib import Path

from mpconsole.core.files.text import read_text


@dataclass(frozen=True)
class ExportFile:
    path: Path
    text: str
    warning: str = ""  # what the person should know before relying on the file

    def difference(self) -> str:
        """A unified diff from the file that is there now; empty if nothing would change."""
        before = read_text(self.path) if self.path.is_file() else ""
        lines = difflib.unified_diff(
            before.splitlines(), self.text.splitlines(), str(self.path), "export", lineterm=""
        )
        return "\n".join(lines)
