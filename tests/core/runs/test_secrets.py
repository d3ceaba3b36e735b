"""Secrets stay out of all that is shown or shared, and nothing that a run acts on is masked."""

import json
from pathlib import Path

import msgspec
import pytest

from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.errors import InputError
from mpconsole.core.runs import control
from mpconsole.core.runs.secret_forms import is_surely_secret
from mpconsole.core.runs.secrets import Secrets, masked
from support.commands import document, mpconsole, refusal
from support.console import console
from support.quick_search import ended, stand_in_search

NAME = "proj-llama3"


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        *((f"prog {flag} %s -v", "9f3c1b") for flag in ("--api-key", "--hf_token", "--wandb-key")),
        *((f"prog --token{gap}%s", "x") for gap in ("=", " ", "   ", " \\\n  ")),
        *((f"{name}=%s prog", "4711x") for name in ("WANDB_KEY", "PGPASSWORD", "MYSQL_PWD")),
        *((f"{name}=%s prog", "12") for name in ("DB_PASS", "HF_TOKEN", "wandb.api_key", "apiKey")),
        ("prog --password '%s' -v", 'two "words"'),
        ('sh -c "prog --client-secret \\"%s\\""', "a b"),
        ("sh -c 'prog --token %s' --name 'x'", "a,b;c&d"),
        ("prog --token %s", "-Zq81"),
        ("IMAGE_API_KEY=%s prog", "12"),
        ("Command '['prog', '--api-key', '%s']' failed", "9f3c"),
        ('{"PGPASSWORD": "%s", "A": "1"}', "pw"),
        ("password: %s", "hunter2"),
        ("curl -H 'Authorization: Bearer %s' host", "9f3c"),
        ('curl -H "authorization: Basic %s"', "YW5uOnB3=="),
        ("curl -H 'X-Api-Key: %s' host", "9f3c"),
        ("curl -s -u ann:%s host", "pw"),
        ("--header 'Bearer %s'", "eyJh.bGci.OiJ"),
        ("git clone https://%s@host/x.git", "9f3c"),
        ("https://%s:x-oauth-basic@host/x", "9f3c"),
        ("redis://:%s@host:6379", "p@ss"),
        ("https://host/x?token=%s&page=2", "9f3c1b7e"),
    ],
)
def test_forms_of_secrets(form, secret):
    assert masked(form % secret) == masked(form % "***") == form % "***"


@pytest.mark.parametrize(
    "text",
    [
        "--max-tokens 128 --window-tokens 512 --tokenizer x --key-dim 64 --token-file a.txt",
        "--eos-token '</s>' --pad_token x --sort-key name --pass fold --head-key 64",
        "git@host:org/x.git ssh://git@host/x ssh://ann@host https://host/a@b model@main",
        "TOKENIZERS_PARALLELISM=false EOS_TOKEN_ID=2 PWD=/a OLDPWD=/b PATH=/bin BLOCK_KEY=64",
        "--use-auth-token --model x --token $HF_TOKEN --api-key {key} --use_auth_token true",
        "token=128,256,512 key=(64, 'fp16') next token: something; first token: 123.456ms",
        '{"encoder.layer.0.attention.self.key": "bfp_bf8", "model.embed_tokens": "bf16"}',
        "runs/token=abcd1234/out.json, a bearer token, 12 passed",
    ],
)
def test_ordinary_words_stay(text):
    assert masked(text) == text


def test_a_short_value_is_sought_only_as_a_word():
    secrets = Secrets.of({"env": {"PGPASSWORD": "test"}, "command": "prog --token 1"})
    assert secrets.mask("1 tests: login with test failed") == "1 tests: login with *** failed"


@pytest.mark.parametrize(
    "name",
    [
        *("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "apikey", "PGPASSWORD", "WANDB_KEY", "CACHE_TOKEN"),
        *("DB_PASSWORD_PROD", "SECRET_KEY_BASE", "API_KEY_2", "token_for_ci", "ACCESS-KEY"),
    ],
)
def test_a_secret_variable_is_neither_stored_nor_shown(name, monkeypatch):
    with pytest.raises(InputError, match=f"export {name} in your shell"):
        control.start(BenchSpec(config="quick", env={name: "0a1b2c3d4e"}))
    monkeypatch.setenv(name, "0a1b2c3d4e")
    assert masked("login with 0a1b2c3d4e failed") == "login with *** failed"


@pytest.mark.parametrize(
    "variable",
    [
        *("HF_TOKEN_PATH=/a/token.txt", "GOOGLE_APPLICATION_CREDENTIALS=/a/key.json"),
        *("TOKENIZERS_PARALLELISM=false", "EOS_TOKEN_ID=2", "MAX_TOKEN=128", "COMPILE_PASS=fold"),
    ],
)
def test_other_variables_may_be_stored(variable):
    assert not is_surely_secret(*variable.split("="))


@pytest.fixture
def leaky(tmp_path):
    """A search whose device prints its secrets with nothing to know them by."""
    spec = stand_in_search(tmp_path, save_logs=True)
    told = "print('Error:', *sys.argv[3::2], os.environ['SERVICE_KEY'], os.environ['MYSQL_PWD'])"
    device = tmp_path / "device.py"
    device.write_text(device.read_text().replace("top1 = ", f"{told}\ntop1 = ", 1))
    device.write_text(device.read_text().replace('    print("the card is warm")', f"    {told}"))
    extra = " --api-key 9f3c1b --hf_token 'zq 81' --from https://7c0ffee@host/x"
    env = {"SERVICE_KEY": "0a1b2c3d4e", "MYSQL_PWD": "hunter", "TOKENIZERS_PARALLELISM": "false"}
    return msgspec.structs.replace(spec, command=spec.command + extra, env=env)


def leaked(text):
    return [s for s in ("9f3c1b", "zq 81", "7c0ffee", "0a1b2c3d4e", "hunter") if s in text]


def test_a_search_shows_and_shares_no_secret(leaky, tmp_path):
    (tmp_path / "crash").touch()
    state = ended(control.start(leaky))
    failed = mpconsole("attach", 1, code=1)
    assert "Error: *** ***" in failed.stderr
    (tmp_path / "crash").unlink()
    result = document("resume", 1)
    mpconsole("export", 1, "--format", "report", "--to", "exported.md")
    logs = list(Path(result["logs"]).iterdir())
    files = [state.folder.journal, Path(result["report"]), tmp_path / "exported.md", *logs]
    texts = [failed.stderr, json.dumps(result), mpconsole("show", 1).stdout]
    assert not leaked("".join([*texts, *(file.read_text() for file in files)]))
    assert "TOKENIZERS_PARALLELISM=false" in result["command"]
    assert len(leaked(state.latest_log.read_text())) == 5  # the device got them all


async def test_the_console_shows_no_secret(leaky):
    ended(control.start(leaky))
    async with console("runs", size=(300, 80)) as driven:
        screens = [await driven.shows("Error: *** ***")]
        await driven.press("l")
        screens.append(await driven.shows("Error: *** ***"))
        await driven.press("escape", "R")
        screens.append(await driven.shows("MYSQL_PWD=***"))
    assert not leaked("".join(screens))


def test_a_refusal_repeats_no_secret():
    assert "--token ***" in refusal("tune", "--command", "prog --token 9f3c 'unclosed")


@pytest.mark.parametrize("word", [NAME, "self_attn", "measured"])
def test_a_secret_that_is_part_of_a_name_changes_nothing(word, tmp_path, monkeypatch):
    (work := tmp_path / NAME).mkdir()
    spec = stand_in_search(work)
    expected = Path(document("show", ended(control.start(spec)).id)["config"]).read_text()
    monkeypatch.setenv("JUPYTER_TOKEN", word)
    (work / "crash").touch()
    state = ended(control.start(spec))
    assert word == "measured" or word not in state.folder.journal.read_text()
    (work / "crash").unlink()

    resumed = document("resume", state.id)
    assert (resumed["workdir"], Path(resumed["config"]).read_text()) == (str(work), expected)
    assert "***" not in resumed["command"]
    assert document("rerun", state.id)["config"] == resumed["config"]
    monkeypatch.delenv("JUPYTER_TOKEN")
    assert document("export", state.id)["files"] == [resumed["config"]]
    assert not [path for path in tmp_path.rglob("*") if "***" in path.name]


def test_a_sweeps_own_secrets_reach_only_its_function(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(api_key, n, trace_dir):\n    assert n == 1\n    return {'length': len(api_key)}\n"
    )
    cases = [{"api_key": "9f3c1b", "n": n} for n in (1, 2)]
    sweep = {"benchmarks": [{"benchmark_name": "mine.f", "benchmark_params": cases}]}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    result = document("bench", "--config", "sweep.yaml", "--retries", 0, code=1)
    mpconsole("export", 1, "--to", "all.tsv")
    assert result["benchmarks"][0]["results"][0]["length"] == 6
    journal = control.open_run("1").folder.journal
    assert not leaked(json.dumps(result) + journal.read_text() + (tmp_path / "all.tsv").read_text())
