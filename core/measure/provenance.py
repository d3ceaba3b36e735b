"""Which model a result is of, and the licence that passes to a checkpoint made from it."""

import re
from collections.abc import Mapping
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import parse_yaml
from mpconsole.core.files.reading import read_text
from mpconsole.core.measure.models import is_folder, local_folder
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.runs.exhibits import Code, Line
from mpconsole.core.runs.outputs import CARD_NAME

_FIELDS = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)
_HUB_SECONDS = 10.0  # a card is not worth a longer wait


def model_version(inventory: Inventory) -> Line:
    if is_folder(inventory.model):
        stamp = Code(inventory.revision[:12])
        return "Model: ", Code(inventory.model), ", whose files' sizes and times give ", stamp
    return "Model: ", Code(inventory.model), ", revision ", Code(inventory.revision)


def licence_of(model: str, revision: str) -> dict[str, object] | None:
    """The fields of its card's front matter that name it. None if the hub could not be asked."""
    folder = local_folder(model, revision)
    fields: Mapping[str, object] | None
    if folder and (folder / CARD_NAME).is_file():
        fields = _front_matter(folder / CARD_NAME)
    elif is_folder(model):
        fields = {}
    elif (fields := _on_the_hub(model, revision)) is None:
        return None
    return {name: fields[name] for name in _FIELDS if fields.get(name)}


def _front_matter(card: Path) -> Mapping[str, object]:
    try:
        found = _FRONT_MATTER.match(read_text(card))
        fields = parse_yaml(found[1], card) if found else None
    except InputError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _on_the_hub(model: str, revision: str) -> Mapping[str, object] | None:
    from huggingface_hub import model_info

    try:
        card = model_info(model, revision=revision or None, timeout=_HUB_SECONDS).card_data
    except Exception:  # the hub client lets its HTTP library's own errors through
        return None
    return {name: card.get(name) for name in _FIELDS} if card is not None else {}
