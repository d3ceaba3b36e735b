"""Runs the manual's commands as they are written, page by page, in one folder.

A card's test, `tt-smi`, `srun` and the hosts are stand-ins. It takes about half an hour.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import port, stand_in, tiny_models
from support.ssh import ssh_server

ROOT = Path(__file__).resolve().parents[2]
FIRST = ("first-search", "search")  # later pages use their runs
TEST = """
from stand_in import trial

def test_my_model():
    trial("mixed_precision_experiments/configs/my-model.json")
"""
VIT_TEST = """
import os, port

def test_vit():
    os.environ["PORT_PRECISION"] = os.environ["VIT_PRECISION"]
    port.run()
"""


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def own_test(work, tools):
    tiny_models.save_llama(work / "my-model")
    write(work / "tests/test_llms.py", TEST)
    write(work / "tests/test_vit.py", VIT_TEST)
    write(work / "modules.txt", "\n".join(port.MODULES))
    write(work / "config.json", '{"default": "bfp_bf8", "model.layers.0.mlp.*": "bfp_bf4"}')
    write(tools / "tt-smi", "#!/bin/sh\n", 0o755)
    for module in (port, stand_in):
        shutil.copy(module.__file__, work / "tests")


def other_hosts(work, tools, stack):
    stack.enter_context(ssh_server(tools))
    own = "".join(f"Host {name}\nSetEnv MPCONSOLE_LOCKS={work}/{name}-locks\n" for name in "ab")
    write(tools / "config", f"{own}Host *\n{(tools / 'ssh_config').read_text()}")
    write(tools / "ssh", f'#!/bin/sh\nexec {shutil.which("ssh")} -F {tools}/config "$@"\n', 0o755)
    write(tools / "srun", '#!/bin/sh\nshift 2\nexec "$@"\n', 0o755)


def run_page(page, work):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    for name, source in re.findall(r"Save this as `(.+?)`.*?```\w+\n(.*?)```", text, re.DOTALL):
        write(work / name, source)
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    shutil.rmtree(tools := work / "tools", ignore_errors=True)
    tools.mkdir()
    path = os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "CHECKOUT": str(ROOT)}
    with ExitStack() as stack:
        if page == "your-test":
            own_test(work, tools)
        elif page == "devices":
            other_hosts(work, tools, stack)
        elif page == "install":  # which writes under ~
            models = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
            env |= {"HOME": str(work), "HF_HOME": models}
        return subprocess.run(["bash", "-exc", script], cwd=work, env=env).returncode


def main():
    pages = [p.stem for p in sorted((ROOT / "docs").glob("*.md")) if "```sh" in p.read_text()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--pages", nargs="+", default=list(dict.fromkeys([*FIRST, *pages])))
    options = parser.parse_args()
    (work := options.work.resolve()).mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("MPCONSOLE_HOME", str(work / "home"))
    failed = [page for page in options.pages if run_page(page, work)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
