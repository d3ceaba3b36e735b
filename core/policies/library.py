"""Named YAML files of one kind: those that ship, and the user's own, which come first."""

from pathlib import Path

import platformdirs

from mpconsole.core.home import CONFIGS


def user_folder(kind: str) -> Path:
    return platformdirs.user_config_path("mpconsole") / kind


def named_files(kind: str) -> dict[str, Path]:
    folders = (CONFIGS / kind, user_folder(kind))
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}
