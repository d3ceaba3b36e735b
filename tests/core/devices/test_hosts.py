"""What only ssh and launchers do. test_executors.py holds them to the contract."""

import os
import shlex
import signal
import tempfile
from pathlib import Path

import pytest

from mpconsole.core.devices import locks
from mpconsole.core.devices.remote.hosts import hosts_file, routes
from mpconsole.core.errors import InputError
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.runs import control
from support.commands import document, mpconsole, refusal, wait_for
from support.console import console
from support.engine import HANG, alive, finished, gate, lines, spec_file, start, until, values
from support.hosts import bare_python, launcher, link_to, name_hosts
from support.namespaces import namespace
from support.quick_search import ended, stand_in_search
from support.vendor_tools import NVIDIA, install_tool


def failure(**settings):
    state = finished(start("true", **settings))
    assert (state.status, state.bad_input, state.trials) == ("failed", True, [])
    return state.reason


@pytest.fixture
def unshared():
    """A folder that `hiding` can take from a launcher."""
    with namespace("-m", "true"), tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.parametrize("cut", [signal.SIGKILL, signal.SIGSTOP], ids=["closed", "silent"])
def test_a_cut_links_trial_runs_again_and_is_recorded_once(ssh_config, tmp_path, monkeypatch, cut):
    if cut == signal.SIGSTOP:
        monkeypatch.setenv("MPCONSOLE_LINK_TIMEOUT", "8")
    stranded = f"[ $NODE = b -a ! -e stranded ] && {{ echo $$ > stranded; {HANG}; }}"
    state = start(*[f"{stranded}; {gate('go')}; echo $0 >> ran; echo result $0"] * 4, hosts="a,b")
    (pid,) = lines(tmp_path / "stranded", 1)
    link_to("b", state).send_signal(cut)
    wait_for(lambda: not alive(pid))
    until(state, lambda: state.failures)
    (tmp_path / "go").touch()

    assert values(finished(state)) == sorted(lines(tmp_path / "ran")) == [*"0123"]
    assert list(state.failures.values()) == ["its host was lost"]
    assert {trial.attempts for trial in state.trials} == {1}
    assert state.warnings[0].startswith("b was lost")


def test_a_queue_is_no_trials_time_and_a_preempted_job_is_launched_again(private_home, tmp_path):
    (tmp_path / "srun").write_text(
        f"""#!/bin/sh
        echo "srun: job 7 queued and waiting for resources" >&2
        {gate("granted")}
        printf 'Welcome, and no newline'
        exec {launcher(private_home)} "$@"
        """
    )
    (tmp_path / "srun").chmod(0o755)
    script = f"[ -e began ] || {{ echo $$ $PPID > began; {HANG}; }}; echo result 1"
    state = start(script, launcher="./srun")
    queued = "waiting for ./srun: srun: job 7 queued and waiting for resources"
    until(state, lambda: (state.status, state.reason) == ("queued", queued))
    assert not state.jobs
    (tmp_path / "granted").touch()
    for pid in lines(tmp_path / "began", 1)[0].split():  # as Slurm signals a whole step
        os.kill(int(pid), signal.SIGTERM)

    (trial,) = finished(state).trials
    assert (trial.measured, trial.attempts) == (True, 1)
    assert list(state.failures.values()) == ["its host was lost"]


def test_cancel_withdraws_a_queued_launcher(tmp_path):
    state = start("true", launcher=f"sh -c 'echo $$ > queued; {HANG}'")
    (pid,) = lines(tmp_path / "queued", 1)
    control.cancel(state)
    assert (state.status, alive(pid)) == ("cancelled", False)


def test_a_run_gives_up_when_its_only_host_stays_away(private_home, tmp_path, monkeypatch):
    monkeypatch.setenv("MPCONSOLE_LINK_TIMEOUT", "2")
    script = '[ -e gone ] && { echo no such container >&2; exit 1; }; exec "$@"'
    state = start("touch gone; kill -9 $PPID", launcher=shlex.join(["sh", "-c", script, "sh"]))
    assert finished(state).reason.startswith("no host is left")
    assert (state.reason.endswith("no such container"), state.trials) == (True, [])


def test_a_hosts_cards_are_slots_under_its_own_locks(
    ssh_config, private_home, tmp_path, monkeypatch
):
    install_tool(tmp_path / "bin", "nvidia-smi", NVIDIA)
    name_hosts(big={"ssh": "b", "setup": f"PATH={tmp_path}/bin:$PATH\nexport PATH WORD=set"})
    with monkeypatch.context() as there:
        there.setenv("MPCONSOLE_LOCKS", f"{private_home}/b-locks")
        (held,) = locks.try_lock(["GPU-bbbb2222-0000"], locks.Holder("ann", "7")).values()
    try:
        script = "echo result $WORD $CUDA_VISIBLE_DEVICES"
        state = start({"script": script, "slots": 2}, hosts="big", devices="1,2")
        until(state, lambda: state.reason == "big: waiting for cuda:1, held by run 7 of ann")
        shown = document("doctor", "--hosts", "all")["devices"]
    finally:
        os.close(held)
    (trial,) = finished(state).trials
    assert (trial.device, trial.result["value"]) == ("big/cuda:1,cuda:2", "set 1,2")
    assert [(d["name"], d["load"], d["holder"] and d["holder"]["user"]) for d in shown[1:]] == [
        ("big/cuda:0", 97, None),
        ("big/cuda:1", 0, "ann"),
        ("big/cuda:2", None, None),
    ]


async def test_the_runs_tab_shows_named_hosts_but_starts_no_launcher(ssh_config, tmp_path):
    install_tool(tmp_path / "bin", "nvidia-smi", NVIDIA)
    setup = f"export PATH={tmp_path}/bin:$PATH"
    name_hosts(a={"setup": setup}, queue={"launcher": f"touch {tmp_path}/launched"})
    async with console("runs", size=(80, 40)) as driven:
        await driven.shows("No runs yet. Press 1 to set up")
        await driven.press("8")
        screen = await driven.shows("██  97 %")
    assert "a/cuda:2" in screen and "▅▅  50 %" in screen
    assert not (tmp_path / "launched").exists()


def test_an_unknown_key_is_neither_asked_about_nor_accepted(ssh_config, tmp_path, monkeypatch):
    known = tmp_path / "known_hosts"
    ssh_config.write_text(f"Host b\nUserKnownHostsFile {known}\n{ssh_config.read_text()}")
    install_tool(tmp_path / "bin", "askpass", "yes")
    monkeypatch.setenv("SSH_ASKPASS", str(tmp_path / "bin" / "askpass"))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    cause = "cannot use b: Host key verification failed; `ssh b` must work with no prompt"
    assert failure(hosts="b") == cause
    state = finished(start("echo result $NODE", hosts="b,a"))
    assert (values(state), state.warnings, known.exists()) == (["a"], [cause], False)


def test_a_jump_host_and_a_launcher_on_the_far_side(ssh_config):
    ssh_config.write_text(f"Host b\nProxyJump a\n{ssh_config.read_text()}")
    state = finished(start("echo result $NODE $WORD", hosts="b", launcher="env 'WORD=x y'"))
    assert values(state) == ["b x y"]


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [
        ("sh -c 'exec $0 </dev/null'", "a launcher must pass its input on"),
        ("sh -c 'echo srun: error: invalid partition >&2; exit 1'", "invalid partition"),
        ("sh -c 'echo @mpconsole null; exec $0'", "several copies"),
    ],
)
def test_a_launcher_that_cannot_work_says_why(prefix, cause):
    assert cause in failure(launcher=prefix)


def test_a_host_says_what_it_lacks(private_home):
    far = {"launcher": launcher(private_home)}
    name_hosts(old=far | {"python": "/no/python"}, bare=far | {"python": bare_python()})
    assert failure(hosts="old").endswith("no Python 3.9 or newer is there: tried /no/python")
    assert "no device cuda:0" in failure(hosts="bare", devices="cuda:0")
    run = document("bench", "--config", "quick", "--hosts", "bare", code=1)
    assert "need a Python with mpconsole's dependencies there" in run["reason"]


def test_a_search_and_a_tuning_need_nothing_there_but_python(private_home, unshared):
    code = [CONFIGS.parent / name for name in ("core", "backends", "configs")]
    prefix = launcher(private_home, hiding=[unshared, *code])
    name_hosts(box={"launcher": prefix, "python": bare_python()})
    there = ended(control.start(stand_in_search(unshared, hosts="box", output="there.json")))
    ended(control.start(stand_in_search(unshared, output="here.json")))
    assert there.status == "done" and there.trials[0].device.startswith("box@")
    assert (unshared / "there.json").read_text() == (unshared / "here.json").read_text()

    (unshared / "sizes.py").write_text("BLOCK = 16")
    (unshared / "kernel.py").write_text(
        "import sizes, sys\n"
        "print('Triton autotuning for function f finished after 0.1s; best config selected:',"
        " f'BLOCK: {sizes.BLOCK * int(sys.argv[1])};')"
    )
    tune = ("tune", "--command", "{python} kernel.py {m}", "--grid", "m=1,2", "--hosts", "box")
    assert [row["config"]["BLOCK"] for row in document(*tune, cwd=unshared)["table"]] == [16, 32]


def test_python_in_a_trial_and_in_a_reset_is_the_hosts_own(private_home, tmp_path):
    (python := tmp_path / "python-there").symlink_to(bare_python())
    name_hosts(box={"launcher": launcher(private_home), "python": str(python)})
    (tmp_path / "modules.txt").write_text("head")
    (tmp_path / "say.py").write_text(
        "import os, sys\n"
        "first = not os.path.exists('said')\n"
        "with open('said', 'a') as said:\n"
        "    print(sys.argv[1], sys.executable, file=said)\n"
        "sys.exit('the card hung') if first else print('PCC: 0.95')\n"
    )
    document(
        *("eval", "--modules", "modules.txt", "--hosts", "box", "--figure", r"pcc=PCC: (\S+)"),
        *("--command", "{python} say.py trial {config}", "--require", "pcc>=0.9"),
        *("--reset-command", "{python} say.py reset"),
        cwd=tmp_path,
    )
    said = (tmp_path / "said").read_text().splitlines()
    assert said == [f"{job} {python}" for job in ("trial", "reset", "trial", "trial")]


def test_a_hosts_own_folder_and_files_come_first(private_home, tmp_path):
    (checkout := tmp_path / "checkout").mkdir()
    for folder, word in ((checkout, "theirs"), (tmp_path, "ours")):
        (folder / "word").write_text(word)
    name_hosts(box={"launcher": launcher(private_home), "folder": str(checkout)})
    (tmp_path / "kernel.sh").write_text("echo $(cat $1) $PWD")
    tune = ("tune", "--command", "sh kernel.sh word", "--hosts", "box", "--retries", 0)
    run = document(*tune, code=1)
    assert control.open_run(run["run"]).latest_log.read_text() == f"theirs {checkout}\n"
    assert run["warnings"][0].endswith("uses its own word, which differs from ours")


@pytest.mark.parametrize("typed", ["a,me@b", " a, me@b ", "[a, me@b]", "a me@b", "'a';\"me@b\""])
def test_spellings_of_hosts(typed):
    assert [route.command()[-2] for route in routes(typed, None)] == ["a", "me@b"]


@pytest.mark.parametrize("text", ["[a, b]", "a:\nb:\n", "a: a\nb: {ssh: b}"])
def test_forms_of_the_hosts_file(text):
    hosts_file().parent.mkdir(parents=True)
    hosts_file().write_text(text)
    assert [(route.name, route.host.ssh) for route in routes("all", None)] == [(*"aa",), (*"bb",)]


def test_a_launcher_pasted_from_a_web_page():
    (route,) = routes(None, "srun\xa0-p tt")
    assert route.command() == ["srun", "-p", "tt", "/bin/sh"]


def test_a_launcher_can_have_copies():
    name_hosts(tt={"ssh": "login", "launcher": "srun -p tt"})
    first, second = routes("tt*2", None)
    assert (first.name, second.name) == ("tt.1", "tt.2")
    assert second.command()[-2:] == ["login", "srun -p tt /bin/sh"]
    name_hosts(tt={"luancher": "srun"})
    with pytest.raises(InputError, match=r"hosts\.yaml, tt: .* luancher"):
        routes("tt", None)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hosts": "-oProxyCommand=x"}, "cannot read the host"),
        ({"hosts": "a,a"}, "names a twice"),
        ({"hosts": "a*2"}, "a host has one copy"),
        ({"hosts": " , "}, "names no host"),
        ({"hosts": "all"}, "which has none"),
        ({"launcher": "srun 'x"}, "cannot read the launcher"),
        ({"launcher": " "}, "the launcher is empty"),
        ({"launcher": "./absent -p tt"}, "cannot run ./absent"),
        ({"hosts": "a", "ray": "auto"}, "--ray has hosts of its own"),
    ],
)
def test_refusals(tmp_path, settings, cause):
    assert cause in refusal("run", spec_file(tmp_path / "spec.yaml", "true", **settings))
    assert mpconsole("runs", "--json").stdout.strip() == "[]"
