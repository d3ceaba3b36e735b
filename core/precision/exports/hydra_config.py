"""A Hydra config as its program gets it: with its `defaults` merged in, and `${...}` filled."""

import warnings
from collections.abc import Collection
from pathlib import Path

from mpconsole.core.errors import InputError


def composed(document: object, path: Path, keys: Collection[str]) -> object:
    """Those of the keys that it has. The others may hold what only their program can fill in."""
    if not isinstance(document, dict):
        return document
    own = {key: value for key, value in document.items() if key in keys}
    if not document.get("defaults") and "${" not in str(own):
        return own

    # These are slow to load, and most plans are whole by themselves.
    from hydra import compose, initialize_config_dir
    from hydra.errors import HydraException
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    try:
        with (
            warnings.catch_warnings(action="ignore"),
            initialize_config_dir(str(path.absolute().parent), version_base="1.2"),
        ):
            config = compose(path.name)
            values = {key: config[key] for key in keys if key in config}
            return {
                key: OmegaConf.to_container(value, resolve=True)
                if OmegaConf.is_config(value)
                else value
                for key, value in values.items()
            }
    except (HydraException, OmegaConfBaseException, YAMLError, UnicodeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{path}: Hydra cannot compose it: {cause}") from None
