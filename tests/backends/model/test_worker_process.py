import json
import os
import socket
import subprocess

import msgspec

from mpconsole.core.devices.jobs import module_command
from mpconsole.core.measure.protocol import WORKER, Download, Measure, Measurement


def test_one_process_answers_in_turn_and_outlives_bad_input(emulator, tiny, tmp_path):
    setup, log = tiny("llama"), tmp_path / "log"
    trial = Measure(setup, {"model.layers.0.mlp.up_proj.weight": "accurate:w=bfp4"})
    requests = [Download(setup), Measure(setup, {"lm_head.weight": "HiFi9"}), trial, trial]
    ours, theirs = socket.socketpair()
    ascii_locale = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(module_command(WORKER), stdin=theirs, env=ascii_locale) as worker:
        theirs.close()
        with ours, ours.makefile("rb") as replies:
            for request in requests:
                ours.sendall(msgspec.json.encode({"log": str(log), "request": request}) + b"\n")
            downloaded, refused, first, second = (json.loads(next(replies)) for _ in requests)
    assert worker.returncode == 0
    assert downloaded["reply"]["folder"] == setup.model
    assert refused["bad_input"] and "HiFi9" in refused["error"]
    assert first == second
    assert msgspec.convert(first["reply"], Measurement).top1 == emulator.handle(trial).top1
    assert log.read_text(encoding="utf-8").count("TOP1 — min=") == 2
    assert log.read_text(encoding="utf-8").count("loading 0/1") == 1
    assert log.read_text(encoding="utf-8").endswith("(emulated)\n")
