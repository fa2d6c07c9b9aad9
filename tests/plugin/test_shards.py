"""Sample budgets and transcripts in shards, on one process and on remote workers."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from losscheck.auditing import audit
from losscheck.auditing.shards import audit_shard, merge_audit
from losscheck.errors import UsageError
from losscheck.faults import transcripts
from losscheck.faults.logprobs import Reporter
from losscheck.models.loading import ModelCopies
from losscheck.models.toy import toy_model
from losscheck.settings import Settings
from losscheck.transcript import write_transcript

PROMPTS = [[first, second] for first in range(12) for second in range(12)]
PROJECT = """
import losscheck
from losscheck import faults, reference

@losscheck.parametrize_with_checks(
    {"right": reference.verify, "leaky": faults.CATALOGUE["verifiers.resample_from_p"].subject},
    only="distribution[plain]", shards=3, max_samples=30_000,
)
def test_budget(check):
    check()

@losscheck.parametrize_with_checks("hot.jsonl", shards=2, dtype="float32")
def test_transcript(check):
    check()
"""
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST")
} | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def target():
    return toy_model(16)


def draw(target, temperature):
    distribution = transcripts.changed(temperature=temperature)
    return transcripts.record(target, Settings(), distribution, prompts=PROMPTS, length=20)


def merged(path, count, **options):
    parts = [audit_shard(str(path), shard=(index, count), **options) for index in range(count)]
    return merge_audit(json.loads(json.dumps(parts[::-1])))


def verdicts(report):
    return {finding.label: finding.verdict for finding in report.findings}


@pytest.mark.parametrize(
    ("temperature", "change", "verdict"),
    [
        (1.0, {}, "pass"),
        (1.4, {}, "fail"),
        (1.4, {"redraws": 2}, "inconclusive"),
        (1.4, {"settings": {"temperature": 1, "seed": 5}}, "inconclusive"),
        (1.0, {"settings": {"temperature": 1, "max_new_tokens": 10}}, "fail"),
    ],
    ids=["honest", "too hot", "draws unseen", "one seed", "too long"],
)
def test_shards_agree_with_a_whole_audit(tmp_path, target, temperature, change, verdict):
    path = tmp_path / "saved.jsonl"
    write_transcript(path, [line.model_copy(update=change) for line in draw(target, temperature)])
    options = {"model": ModelCopies.of(target), "dtype": "float32"}
    whole, shards = audit(str(path), **options), merged(path, 5, **options)
    assert whole.verdict == shards.verdict == verdict
    assert verdicts(whole) == verdicts(shards)


def test_shards_of_a_transcript_that_changed_are_refused(tmp_path, target):
    path, parts = tmp_path / "saved.jsonl", []
    for index, temperature in enumerate((1.0, 1.4)):
        path.unlink(missing_ok=True)
        write_transcript(path, draw(target, temperature))
        options = {"model": ModelCopies.of(target), "dtype": "float32"}
        parts.append(audit_shard(str(path), shard=(index, 2), **options))
    with pytest.raises(UsageError, match="differ in their transcript"):
        merge_audit(parts)


def test_only_a_file_can_be_split():
    with pytest.raises(UsageError, match="cannot read reference"):
        audit_shard("reference", shard=(0, 2))


@contextmanager
def remote_worker(folder):
    """A `--tx` flag for a socket server on loopback, in `folder`."""
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0"]
    pipes = {"stdout": subprocess.PIPE, "stdin": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **pipes) as server:
        try:
            port = re.search(r"'127.0.0.1', (\d+)", server.stdout.readline())[1]
            yield f"--tx=socket=127.0.0.1:{port}//chdir={folder}"
        finally:
            server.kill()


def run_pytest(folder, *flags):
    command = [sys.executable, "-m", "pytest", "-rf", "--losscheck-report=out", *flags]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout + done.stderr
    return done.stdout, json.loads(Path(folder, "out/report.json").read_text())


def test_remote_workers_give_the_findings_of_one_process(tmp_path, target):
    home = tmp_path / "controller"
    home.mkdir()
    (home / "pytest.ini").write_text("[pytest]")
    (home / "test_large.py").write_text(PROJECT)
    write_transcript(home / "hot.jsonl", map(Reporter(target, alternatives=16), draw(target, 1.4)))
    hosts = [shutil.copytree(home, tmp_path / name) for name in ("one", "two")]

    _, alone = run_pytest(home)
    with ExitStack() as servers:
        flags = [servers.enter_context(remote_worker(host)) for host in hosts]
        output, spread = run_pytest(home, "-v", "--dist=load", *flags)

    assert spread["findings"] == alone["findings"]
    assert all(re.search(rf"\[gw{n}\].* PASSED .*-shard", output) for n in (0, 1))
    # Every shard passes: only their sum is judged.
    assert re.findall(r"^FAILED test_large.py::(\S*)", output, re.MULTILINE) == [
        "test_budget[leaky-distribution[plain]-merged]",
        "test_transcript[hot.jsonl-audit-merged]",
    ]
    assert "Replay: pytest test_large.py::test_budget --losscheck-seed=0" in output
    assert "2 failed, 9 passed" in output


def test_each_call_in_a_sharded_test_is_judged(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]")
    (tmp_path / "test_both.py").write_text(
        "import losscheck\n"
        "from losscheck import faults, reference\n"
        "@losscheck.parametrize_with_checks(\n"
        "    reference.verify, only='distribution[plain]', shards=2, max_samples=20_000\n"
        ")\n"
        "def test_both(check):\n"
        "    check(faults.verifiers.resample_from_p)\n"
        "    check(reference.verify)\n"
    )
    output, _ = run_pytest(tmp_path, "-v")
    assert "test_both[verify-distribution[plain]-merged] FAILED" in output
    assert "test_both[verify-distribution[plain]-merged-call2] PASSED" in output
