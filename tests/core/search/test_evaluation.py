"""`eval`, with exact products and with the device's."""

import bz2
from types import SimpleNamespace

import msgspec

from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import Target, load_target
from mpconsole.core.runs import control
from mpconsole.core.search.spec import EvalSpec
from support.checkout import SMALL_OPTIONS
from support.commands import document, mpconsole, refusal

BOOK = "tests/benchmark/reference_outputs/tale-of-two-cities.txt.bz2"
LATER_KEYS = ("device_casts", "runs_at", "casts_routers", "kv_cache", "unties_head")


def evaluate(checkout, *arguments, run=document):
    model = checkout.inventory.model
    return run("eval", "--model", model, *SMALL_OPTIONS, *arguments, cwd=checkout.folder)


def test_it_measures_with_the_devices_products(checkout):
    run, exact = evaluate(checkout), evaluate(checkout, "--products", "exact")
    real = run["as_device"]
    assert (real["math"], exact["as_device"]) == ("HiFi2+l1acc", None)
    assert real["kl"] == run["kl"] > exact["kl"] > 0
    assert "with exact products" in mpconsole("show", exact["run"]).stdout


def test_bfp4_that_the_device_casts_is_warned_of(checkout):
    checkout.write("port.yaml", "extends: ttnn\ndevice_casts: [bfp4]\n")
    run = evaluate(checkout, "--target", "port.yaml", "--rules", "*=LoFi:w=bfp4")
    assert run["as_device"] is None
    assert any("casts bfp4 on the device" in w for w in control.open_run(run["run"]).warnings)


def test_tt_xlas_protocol_reads_the_checkouts_book(checkout):
    assert BOOK in evaluate(checkout, "--protocol", "tt-xla", run=refusal)
    checkout.write(BOOK, "")
    (checkout.folder / BOOK).write_bytes(bz2.compress(b"It was no time at all, and so they left."))
    run = evaluate(checkout, "--protocol", "tt-xla")
    assert run["figures"]["top1_min"] == run["figures"]["top1_max"]
    assert (run["windows"], run["intervals"]) == (1, {})


def test_a_target_that_a_release_stored_asks_for_nothing_new(checkout):
    shipped = load_target("tt-xla")
    fields = {k: v for k, v in msgspec.to_builtins(shipped).items() if k not in LATER_KEYS}
    spec = EvalSpec(model=checkout.inventory.model, products="device", workdir=str(checkout.folder))
    run = SimpleNamespace(state=SimpleNamespace(values={"devices": None, "ray": None}))

    def request(target):
        client = EmulatorClient(run, spec.setup(target))
        return client.measure_request(Plan.all_high(checkout.inventory, target))

    old, new = request(msgspec.convert(fields, Target)), request(shipped)
    assert (old.setup.device_casts, old.setup.kv_cache, old.routers) == ((), None, None)
    assert set(old.precisions.values()) == {shipped.high.label}
    assert (new.setup.device_casts, new.setup.kv_cache) == (("bfloat8_b",), "bfloat8_b")
    assert {new.routers, *new.precisions.values()} == {"HiFi2+l1acc:w=bfloat8_b:a=bfloat16"}
