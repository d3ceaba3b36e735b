"""Where mpconsole keeps its own files: those that ship, a user's config, and their state."""

import os
from pathlib import Path

import platformdirs

from mpconsole import configs

CONFIGS = Path(configs.__file__).resolve().parent


def home() -> Path:
    """`$MPCONSOLE_HOME`, or the XDG state folder."""
    if named := os.environ.get("MPCONSOLE_HOME"):
        return Path(named).expanduser().absolute()
    return platformdirs.user_state_path("mpconsole")


def private_folder(name: str) -> Path:
    """A folder of the home that only this user can enter, made on first use."""
    folder = home() / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def user_folder(kind: str) -> Path:
    return platformdirs.user_config_path("mpconsole") / kind


def named_files(kind: str) -> dict[str, Path]:
    folders = (CONFIGS / kind, user_folder(kind))
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.yaml"))}
