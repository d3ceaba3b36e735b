"""Downloads, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy
import pytest
import safetensors.numpy

from mpconsole.core.errors import InputError
from mpconsole.core.measure.adapters import check_no_adapter

COMMIT = "c" * 40
INDEX = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
STALE_INDEX = b'{"weight_map": {"a": "gone.safetensors"}}'
NEEDED = {
    "config.json": b"{}",
    "tokenizer.json": b"{}",
    "model.safetensors.index.json": json.dumps(INDEX).encode(),
    "one.safetensors": b"1" * (2 << 20),
    "two.safetensors": b"2" * (1 << 20),
}
EXTRAS = dict.fromkeys(["pytorch_model.bin", "modeling.py", "onnx/config.json"], b"unwanted")
FILES = NEEDED | EXTRAS
BARE = {"net.safetensors": safetensors.numpy.save({"fc.weight": numpy.zeros((512, 256), "f4")})}
OTHERS = {
    "bare": BARE,
    "adapted": NEEDED | {"adapter_config.json": b"{}", "adapter_model.safetensors": b"3"},
    "older": NEEDED | {"quant_config.json": b'{"version": "GEMV"}'},
    "twice": NEEDED | {"model.safetensors": b"3"},
    "joined": {**NEEDED, "model.safetensors": b"3", "model.safetensors.index.json": STALE_INDEX},
}

# In a process of its own, because the hub client reads its settings once, on import.
FETCH = """
import sys
from mpconsole.backends.model.hub import InputError, Setup, fetch_model
try:
    print(fetch_model(Setup(model=sys.argv[1])))
except InputError as error:
    print(error)
"""
FETCH_CHECKPOINT = """
import sys
from mpconsole.backends.model.given.folder import InputError, checkpoint_folder
for name in sys.argv[1].split():
    try:
        print(sorted(file.name for file in checkpoint_folder(name).iterdir()))
    except InputError as error:
        print(error)
"""
READ_HEADERS = """
import sys
from mpconsole.backends.model import headers, hub
print(headers.read_headers(sys.argv[1], hub.fetch_description(hub.Setup(model=sys.argv[1]))))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        path = urlsplit(self.path).path
        self.server.asked.append(path)
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        held = next((files for name, files in OTHERS.items() if f"/lab/{name}" in path), FILES)
        if "/lab/gated/resolve" in path:
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif "/lab/forbidden/resolve" in path:
            status = 403
        elif self.server.busy:
            self.server.busy -= 1
            status, headers = 429, {"Retry-After": 0}
        elif "/lab/" not in path:
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif "/tree/" in path:
            files = [
                {"type": "file", "path": name, "size": len(data), "oid": "0" * 40}
                for name, data in held.items()
            ]
            body = json.dumps(files).encode()
        elif path.startswith("/api/"):
            files = [{"rfilename": name, "size": len(data)} for name, data in held.items()]
            body = json.dumps({"id": "lab/tiny", "sha": COMMIT, "siblings": files}).encode()
        else:
            body = held[path.split("/", 5)[5]]
            if asked := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[: int(asked[1]) + 1]
        headers |= {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest()}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, server.busy = [], 0
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path),
        "no_proxy": "127.0.0.1",
    }
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}

    def fetch(model, script=FETCH, **more):
        command, env = [sys.executable, "-c", script, model], inherited | settings | more
        return subprocess.check_output(command, env=env, text=True, timeout=300).splitlines()

    server.fetch = fetch
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("bars_off", ["0", "1"])  # the worker turns them off
def test_only_the_needed_files_are_fetched_and_only_once(hub, tmp_path, bars_off):
    *progress, folder = hub.fetch("lab/tiny", HF_HUB_DISABLE_PROGRESS_BARS=bars_off)
    snapshot = tmp_path / "hub" / "models--lab--tiny" / "snapshots" / COMMIT
    assert folder == str(snapshot)
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == NEEDED
    assert progress[-1] == "[progress] downloading, MiB 3/3"
    assert progress.count(progress[-1]) == 1
    hub.asked.clear()
    assert hub.fetch("lab/tiny") == [folder]
    assert hub.asked == []


def test_a_checkpoint_is_downloaded_unless_its_own_file_says_that_we_cannot_decode_it(hub):
    refusal, *_, files = hub.fetch("lab/older lab/tiny", FETCH_CHECKPOINT)
    assert "lab/older is quantised already, by awq with the layout gemv" in refusal
    assert not any("older" in path and path.endswith(".safetensors") for path in hub.asked)
    assert files == str(sorted(NEEDED))


def test_headers_are_read_with_no_config_and_no_download(hub, tmp_path):
    assert hub.fetch("lab/bare", READ_HEADERS) == ["{'fc.weight': ('F32', (512, 256))}"]
    assert not list(tmp_path.rglob("*.safetensors"))


def test_an_adapter_on_the_hub_shows_in_the_cached_folder(hub):
    folder = Path(hub.fetch("lab/adapted")[-1])
    with pytest.raises(InputError, match=r"holds an adapter \(adapter_config.json\)"):
        check_no_adapter("lab/adapted", folder)


def test_of_a_single_file_and_an_index_only_a_whole_one_counts(hub):
    assert "has two checkpoints" in hub.fetch("lab/twice")[-1]
    folder = Path(hub.fetch("lab/joined")[-1])
    assert [path.name for path in folder.glob("*.safetensors")] == ["model.safetensors"]


def test_a_gated_model_says_what_to_do(hub):
    (line,) = hub.fetch("lab/gated")
    assert line.startswith("lab/gated is gated: accept its terms")


def test_a_refusal_is_not_blamed_on_the_network(hub):
    assert "(HTTP 403): if it is gated, accept its terms" in hub.fetch("lab/forbidden")[-1]


def test_a_busy_hub_is_asked_again(hub):
    hub.busy = 3
    assert hub.fetch("lab/tiny")[-1].endswith(COMMIT)
    hub.busy = 1000
    assert hub.fetch("lab/other")[-1].startswith("the hub is limiting requests")


def test_a_checkpoint_gets_the_other_files_but_no_other_weights(hub, tmp_path):
    script = FETCH.replace("print(fetch", "print(fetch_other_files(sys.argv[1], fetch")
    hub.fetch(
        "lab/tiny", script.replace("]))", "])))").replace("Setup,", "Setup, fetch_other_files,")
    )
    fetched = {path.name for path in (tmp_path / "hub/models--lab--tiny/snapshots").rglob("*")}
    assert "modeling.py" in fetched
    assert "pytorch_model.bin" not in fetched


def test_an_unknown_model_suggests_the_nearest(hub):
    (line,) = hub.fetch("distilbert/distilgtp2")
    assert line == "unknown model 'distilbert/distilgtp2': did you mean 'distilbert/distilgpt2'?"


def test_offline_with_nothing_cached_is_not_called_unknown(hub):
    (line,) = hub.fetch("lab/tiny", HF_HUB_OFFLINE="1")
    assert line.startswith("cannot download lab/tiny")


def test_offline_half_a_folder_is_not_taken_for_a_whole_one(hub):
    *_, folder = hub.fetch("lab/tiny")
    Path(folder, "tokenizer.json").unlink()
    (line,) = hub.fetch("lab/tiny", HF_HUB_OFFLINE="1")
    assert line.startswith("cannot download lab/tiny")
