"""What is noted of a submission, and what is hidden in it."""

import os
import subprocess
from pathlib import Path

import pytest

from ensemble.client import provenance
from ensemble.client.credentials import Censor
from ensemble.model.provenance import Commit


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("url: mongodb://me:p@ss/w@db:27017/x # it", "url: mongodb://***@db:27017/x # it"),
        ("git clone https://ghp_abc@example.org/r", "git clone https://***@example.org/r"),
        ("AppManager(port=1, password='a b')", "AppManager(port=1, password=***"),
        ("os.environ['RMQ_PASS'] = x\nrun()", "os.environ['RMQ_PASS'] = ***\nrun()"),
        ("os.environ.get('RMQ_PASSWORD', 'a')", "os.environ.get('RMQ_PASSWORD', ***"),
        ('{"apiKey": "a"}', '{"apiKey": ***'),
        ("  HF_TOKEN: |\n    a\n    b\n  n: 1", "  HF_TOKEN: ***\n    ***\n    ***\n  n: 1"),
        ("fetch --auth-token a", "fetch --auth-token ***"),
        ("curl -u me:a x", "curl -u me:*** x"),
        ("a\n-----BEGIN RSA PRIVATE KEY-----\nb\n-----END RSA PRIVATE KEY-----\nc", "a\n***\nc"),
        ("AppManager(None, 'h', 1, 'guests', 'guest')", "AppManager(None, 'h', 1, 'guests', '***')"),
        ("key = 'from-the-shell'; n = 1", "key = '***'; n = 1"),
    ],
)
def test_credentials_are_hidden(text, stored, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "from-the-shell")
    monkeypatch.setenv("USE_TOKEN", "1")
    assert Censor(["guest"]).text(text) == stored


def test_other_text_is_kept():
    text = (
        "max_tokens: 100\npass: [1, 2]\nif not token:\n    f(token, passes=2)\nif password == x: y\n"
        "http://host:80/a@b git@host:r.git cd $PWD"
    )
    assert Censor().text(text) == text


def test_a_command_line_is_hidden_word_by_word():
    words = ["--set", "db_password=a", "--token", "b", "--set", "url=amqp://c:d@h", "caf\udce9"]
    stored = ["--set", "db_password=***", "--token", "***", "--set", "url=amqp://***@h", "caf\\udce9"]
    assert list(Censor().words(words)) == stored


def git(*arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def test_the_commit_and_its_changes(monkeypatch):
    monkeypatch.setattr(provenance, "GIT_SECONDS", 60)
    assert provenance.commit_of(Path()) is None
    git("init", "-q")
    assert provenance.commit_of(Path()) is None
    Path("run.yaml").write_text("a")
    git("add", ".")
    git("commit", "-qm", "first")
    Path("output").touch()
    assert provenance.commit_of(Path()) == Commit(git("rev-parse", "HEAD"), dirty=False)
    Path("run.yaml").write_text("changed")
    assert provenance.commit_of(Path()) == Commit(git("rev-parse", "HEAD"), dirty=True)


def test_a_git_that_hangs_or_is_missing_is_passed_over(monkeypatch):
    monkeypatch.setattr(provenance, "GIT_SECONDS", 0.05)
    Path("git").write_text("#!/bin/sh\nexec /bin/sleep 600\n")
    Path("git").chmod(0o700)
    monkeypatch.setenv("PATH", os.getcwd())
    assert provenance.commit_of(Path()) is None
    Path("git").unlink()
    assert provenance.commit_of(Path()) is None
