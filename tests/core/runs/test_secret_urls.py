"""URLs that are secrets. None of them is ever opened."""

import json

import pytest

from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.errors import InputError
from mpconsole.core.runs import control
from mpconsole.core.runs.secrets import Secrets, masked

KEY = "MadeUp5ecretValue000"


@pytest.mark.parametrize(
    "form",
    [
        "https://hooks.slack.com/services/T000/B000/%s",
        "https:\\/\\/hooks.slack.com\\/services\\/T000\\/B000\\/%s",
        "https://discord.com/api/webhooks/123456789/%s",
        "https://acme.webhook.office.com/webhookb2/a1@b2/IncomingWebhook/%s/c3",
        "https://chat.example.org/hooks/%s",
        "https://open.feishu.cn/open-apis/bot/v2/hook/%s",
        "https://api.telegram.org/bot1234:%s/sendMessage",
        "https://maker.ifttt.com/trigger/done/with/key/%s",
        "https://hc-ping.com/%s",
        "https://conda.anaconda.org/t/%s/team",
        "https://chat.googleapis.com/v1/spaces/A/messages?key=%s&x=1",
        "https://b.s3.amazonaws.com/m.bin?X-Amz-Expires=60&X-Amz-Signature=%s",
        "https://cdn.example.org/m.bin?Expires=1&amp;Signature=%s&amp;Key-Pair-Id=K1",
        "https://a.blob.core.windows.net/c/m?sv=2024&sig=%s%%3D",
        "https://f.azurewebsites.net/api/run?code=%s",
        "https://%s@o1.ingest.sentry.io/42",
        "postgresql+psycopg://ann:%s@db:5432/runs",
        "smtp://ann@example.org:%s@mail:587",
        "amqp://ann:a/%s@queue",
        "ann:%s@tcp(db:3306)/runs",
        "jdbc:oracle:thin:ann/%s@db:1521",
        "Server=db;Uid=ann;Pwd=%s;Encrypt=yes",
        "AccountName=a;AccountKey=%s==;EndpointSuffix=x",
        "--notify-webhook https://example.org/%s",
        "xoxb-1234-%s",
    ],
)
def test_the_secret_goes_and_the_rest_of_the_line_stays(form):
    line = masked(f"sent ['{form % KEY}'] in 3 ms")
    assert KEY not in line
    assert line.startswith("sent ['") and line.endswith("'] in 3 ms")
    assert masked(line) == line


@pytest.mark.parametrize(
    "text",
    [
        "https://docs.github.com/en/webhooks/about-webhooks",
        "https://github.com/org/repo/blob/0a1b2c3d4e5f/hooks/pre_commit.py",
        "https://github.com/org/repo/tree/v2.4.0/tools/hooks/run_clang17.sh",
        "http://[::1]:8000/org/model@main",
        "https://huggingface.co/org/Model-135M/resolve/main/config.json?download=true",
        "http://localhost:8000/v1/models/org/model@main ray://head:10001",
        "https://example.org/?code=404&key=name&design=flat&page=2",
        "/site-packages/torch/utils/hooks/RemovableHandle.py pre_hook=None hook: ForwardHook12",
    ],
)
def test_ordinary_addresses_stay(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    ("variable", "url", "printed"),
    [
        ("NOTIFY", f"https://hooks.slack.com/services/T0/B0/{KEY}", f"url: /services/T0/B0/{KEY}"),
        ("CI_WEBHOOK_URL", f"https://example.org/in/{KEY}", f"POST /in/{KEY} 404"),
        ("DATABASE_URL", f"postgres://ann:{KEY}%21@db/x", f"login ann, {KEY}! failed"),
    ],
    ids=["form", "name", "password"],  # pytest puts a test's id in the environment
)
def test_a_variables_url_is_known_in_pieces(variable, url, printed, monkeypatch):
    assert KEY in masked(printed)
    assert KEY not in Secrets.of({"env": {variable: url}}).mask(printed)
    monkeypatch.setenv(variable, url)
    assert KEY not in masked(printed + json.dumps(url))


def test_a_webhooks_secret_needs_no_digit():
    assert masked("https://hooks.slack.com/services/T0/B0/madeupsecretvalue").endswith("/***")


def test_a_users_name_in_a_url_is_not_sought_elsewhere_and_a_token_is(monkeypatch):
    monkeypatch.setenv("REPO", "https://alice@example.org/r.git")
    monkeypatch.setenv("MIRROR", f"https://{KEY}@example.org/r.git")
    assert masked(f"/home/alice {KEY}") == "/home/alice ***"


def test_a_webhook_is_not_saved_with_a_run():
    env = {"SLACK_WEBHOOK_URL": f"https://hooks.slack.com/services/T0/B0/{KEY}"}
    with pytest.raises(InputError, match="export SLACK_WEBHOOK_URL in your shell"):
        control.start(BenchSpec(config="quick", env=env))
