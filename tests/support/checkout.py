"""A user's tt-xla checkout in miniature: a tiny model, its scores, its config and a test."""

import json
import shlex
import shutil
import sys
from pathlib import Path

from mpconsole.core.measure.preflight import preflight
from mpconsole.core.measure.protocol import Setup
from support import tiny_models
from support.commands import document, refusal

STAND_IN = Path(__file__).with_name("stand_in.py")
COMMAND = f"{shlex.join([sys.executable, str(STAND_IN)])} {{config}}"
TEST = "tests/test_llms.py::test_tiny"
CONFIG = "third_party/tt_forge_models/tiny/pytorch/mixed_precision_configs/Tiny.json"
USERS_CONFIG = '{ "default": "bfp_bf8" }  \n'
SMALL = {"windows": 4, "window_tokens": 32, "scored_tokens": 16}
SMALL_OPTIONS = [word for name, value in SMALL.items() for word in (f"--{name}", value)]

_CONFTEST = """
def pytest_addoption(parser):
    parser.addoption("--accuracy-testing", action="store_true")
"""
_TEST = f"""
from stand_in import trial

def test_tiny(request):
    assert request.config.getoption("--accuracy-testing")
    trial({CONFIG!r})
"""


def inspected_model(folder):
    """Saves the model, and inspects it into the present home's cache."""
    model = tiny_models.save_llama(folder / "Tiny", num_hidden_layers=3, tie_word_embeddings=True)
    return preflight(Setup(model=str(model), **SMALL))


class Checkout:
    def __init__(self, folder, inventory):
        self.folder, self.inventory = folder, inventory
        self.config = folder / CONFIG
        self.scores = (
            folder / "mixed_precision_experiments/sensitivity_scores/Tiny/sensitivity_Tiny.json"
        )
        names = ["lm_head.weight", *(weight.name for weight in inventory.weights)]
        self.write(self.scores, json.dumps({name: 0.8**at for at, name in enumerate(names)}))
        self.write(CONFIG, USERS_CONFIG)
        self.write("conftest.py", _CONFTEST)
        self.write("tests/test_llms.py", _TEST)
        shutil.copy(STAND_IN, folder / "tests")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def mishaps(self, by_call):
        self.write("mishaps.json", json.dumps(by_call))

    @property
    def calls(self):
        log = self.folder / "calls.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [json.loads(line) for line in lines]

    def search(self, *arguments, code=0):
        model = self.inventory.model
        return document("search", "--model", model, *arguments, code=code, cwd=self.folder)

    def refusal(self, *arguments):
        return refusal("search", "--model", self.inventory.model, *arguments, cwd=self.folder)


def lowered_in(config):
    return {name for name, dtype in json.loads(Path(config).read_text()).items() if "4" in dtype}
