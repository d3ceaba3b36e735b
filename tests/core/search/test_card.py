"""A model card. Those that runs write with their checkpoints are tested with those runs."""

from contextlib import closing
from types import SimpleNamespace

import huggingface_hub
import msgspec
import pytest
import yaml

from mpconsole.core.errors import InputError
from mpconsole.core.measure.checkpoints import Described, StoredAs
from mpconsole.core.measure.provenance import licence_of
from mpconsole.core.runs import control, results
from mpconsole.core.runs.intake import INTAKE, Intake
from mpconsole.core.runs.journal import JournalWriter, Noted
from mpconsole.core.search import facts
from mpconsole.core.search.card_files import card_export, card_formats
from mpconsole.core.search.packing import pack_spec
from support.golden import install

BASE = "some-org/Tiny"


@pytest.fixture
def hub(monkeypatch):
    """What it says of any model. With None, it cannot be reached."""
    answers = SimpleNamespace(card={"license": "other", "license_name": "own", "tags": ["theirs"]})

    def model_info(model, **options):
        if answers.card is None:
            raise OSError("no network")
        return SimpleNamespace(card_data=huggingface_hub.ModelCardData(**answers.card))

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    return answers


def with_facts(state, noted):
    with closing(JournalWriter(state.folder.journal)) as journal:
        for name, value in noted.items():
            journal.append(Noted(name=name, value=msgspec.Raw(msgspec.json.encode(value))))
    return control.open_run(state.id)


@pytest.fixture
def packed(private_home):
    """Of a model from the hub, measured on a private text."""
    source = control.open_run(install("v2-search-vllm", private_home))
    journal = source.folder.journal
    journal.write_text(journal.read_text().replace('"/project/Tiny"', f'"{BASE}"'))
    text = Intake(name="/home/me/our data/chats.txt", files=1, records=1, tokens=9, digest="0a1b")
    return with_facts(control.open_run(install("v2-pack", private_home)), {INTAKE: text})


def test_a_card_is_fit_to_publish(packed, hub, tmp_path):
    (card,) = card_export(packed, tmp_path / "README.md")
    assert yaml.safe_load(card.text.split("---\n")[1]) == {
        "base_model": BASE,
        "base_model_relation": "quantized",
        "pipeline_tag": "text-generation",
        "license": "other",
        "license_name": "own",
        "tags": ["quantized", "compressed-tensors", "mpconsole"],
    }
    said = ("takes 59.5 kB", "| `bf16` | 10 |", "(emulated)", "| KL | 0.0012 (0.0009 to 0.0015) |")
    assert all(each in card.text for each in said)
    assert "from chats.txt, with the digest `0a1b`" in card.text
    assert not any(each in card.text for each in ("/project", "/home", "our data"))
    assert not card.notes


def test_a_licence_that_is_not_to_be_had_is_warned_of(packed, hub, tmp_path):
    hub.card = None
    (card,) = card_export(packed, tmp_path / "README.md")
    assert "license" not in card.text and "before you publish" in card.notes[0]


@pytest.mark.parametrize(
    ("readme", "licence"),
    [
        ("---\r\nlicense: mit\r\ntags: [a]\r\n---\r\n# Mine", {"license": "mit"}),
        ("# Mine\n---\nlicense: mit\n---\n", {}),
        ("---\n[unclosed\n---\n", {}),
    ],
)
def test_a_folders_licence_is_in_its_front_matter(readme, licence, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "README.md").write_text(readme)
    assert licence_of(str(tmp_path), "") == licence


def test_anyones_checkpoint_gets_a_card_outside_its_folder(private_home, tmp_path):
    state = control.open_run(install("v2-eval-emulated", private_home))
    assert not card_formats(state)
    formats = {name: StoredAs("int4_g128", 4.2) for name in "abc"}
    note = "/srv/theirs/config.json declares no cache"
    given = Described(
        path="/srv/theirs", digest="9e", method="AWQ", bytes=2000, formats=formats, notes=(note,)
    )
    state = with_facts(state, {facts.GIVEN_CHECKPOINT.name: given})
    (card,) = results.plan_export(state, "card")
    assert card.path.is_relative_to("/project/mixed_precision_experiments")
    report = results.report_text(state, tmp_path / "report.md")
    assert "- Checkpoint: `/srv/theirs` (AWQ, 2.0 kB), with the digest `9e`" in report
    assert "It takes 2.0 kB" in card.text and "| `int4_g128` | 3 |" in card.text
    assert "config.json declares" in card.text and "/srv" not in card.text
    with pytest.raises(InputError, match="a checkpoint already"):
        pack_spec(state, "compressed-tensors", "", None)
