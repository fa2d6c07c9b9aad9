"""Audits of saved output and of local decoders, and the command line."""

import functools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import GPT2LMHeadModel
from typer.testing import CliRunner

from losscheck import audit, reference
from losscheck.auditing.options import SHARES
from losscheck.auditing.shards import audit_shard, merge_audit
from losscheck.cli.main import app
from losscheck.errors import UsageError
from losscheck.faults import logprobs
from losscheck.judges.losses import log_alpha_after
from losscheck.models.toy import toy_model
from tests.subjects.stand_in import StandIn, serving
from tests.subjects.toy_language import EOS, pair, tokenizer

REPLIES = Path(__file__).parents[2] / "fixtures" / "replies"


@functools.cache
def drawn(temperature, count=80):
    """Prompts and outputs that end at EOS or after 24 tokens."""
    asked = {"temperature": temperature, "max_tokens": 24}
    prompts = [[3 + number % 50, 4 + number // 50] for number in range(count)]
    return [(p, StandIn().decode(p, asked | {"seed": n})[0]) for n, p in enumerate(prompts)]


def lines(temperature, count=80, /, **settings):
    return [
        {"prompt_token_ids": prompt, "token_ids": tokens, "settings": settings}
        for prompt, tokens in drawn(temperature, count)
    ]


@pytest.fixture
def save(tmp_path):
    def save(rows):
        path = tmp_path / "saved.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return save


@pytest.fixture
def run(save):
    return lambda rows, **options: audit(save(rows), **{"model": pair()} | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The toy model on disk, with no tokenizer."""
    path, toy = tmp_path_factory.mktemp("toy"), pair().precise
    model = GPT2LMHeadModel(toy.config)
    model.load_state_dict(toy.state_dict())
    model.save_pretrained(path)
    return str(path)


def verdicts(report):
    return {finding.label: finding.verdict for finding in report.findings}


def test_an_honest_transcript_passes_and_a_hot_one_fails(run):
    run(lines(1, temperature=1, max_new_tokens=24)).assert_passed()
    assert verdicts(run(lines(1.5, temperature=1)))["distribution"] == "fail"


def test_greedy_lines_are_judged_as_greedy(run):
    run(lines(0, 12, temperature=0)).assert_passed()
    assert verdicts(run(lines(1, 4, temperature=0)))["greedy"] == "fail"


def test_a_missing_temperature_is_inconclusive_until_it_is_set(run):
    assert run(lines(1, max_new_tokens=24)).verdict == "inconclusive"
    run(lines(1), settings={"temperature": 1}).assert_passed()


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_right_length_alone_is_no_pass(run, temperature):
    rows = lines(temperature, 4, temperature=temperature, max_new_tokens=24)
    assert run(rows, model=None).verdict == "inconclusive"


def test_text_never_fails_the_distribution(run):
    decode = tokenizer().decode
    rows = [
        {"prompt": decode(p), "text": decode(tokens), "settings": {"temperature": 1}}
        for p, tokens in drawn(1.5)
    ]
    assert run(rows).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("settings", "check"),
    [
        ({"max_new_tokens": 20}, "length"),
        ({"eos_token_ids": [EOS, 7]}, "stopping"),
        ({"stop_sequences": [[EOS], [7]]}, "stopping"),
    ],
)
def test_an_overrun_fails_its_own_check_and_not_the_distribution(run, settings, check):
    results = verdicts(run(lines(1, temperature=1, **settings)))
    assert [label for label, verdict in results.items() if verdict == "fail"] == [check]


def test_an_early_end_is_a_warning(run):
    report = run(lines(0, 12, temperature=0, max_new_tokens=30))
    assert (report.verdict, verdicts(report)["length"]) == ("pass", "warning")


def test_replies_that_are_lost_by_their_content_make_no_false_fail(run):
    """An honest server breaks on the best token, so the replies that are left seem too flat."""
    kept, lost = [], []
    for seed in range(900):
        prompt = [3 + seed % 50, 4 + seed // 50]
        drew, best = (
            StandIn().decode(prompt, {"temperature": heat, "max_tokens": 1, "seed": seed})[0]
            for heat in (1, 0)
        )
        line = {"prompt_token_ids": prompt, "settings": {"temperature": 1}}
        if drew == best:
            lost.append(line | {"failure": "HTTP 500"})
        else:
            kept.append(line | {"token_ids": drew})
    assert run(kept).verdict == "fail"
    report = run(lost + kept)
    assert report.verdict == "inconclusive"
    assert "unseen draws could account for that" in report.findings[0].message


def test_a_broken_last_line_is_refused_even_after_a_fault(run):
    for last, named in [
        ({"token_ids": [5]}, "--prompt"),
        (lines(1, 1)[0] | {"token_ids": [999]}, "999"),
    ]:
        with pytest.raises(UsageError, match=named):
            run([*lines(1.5, temperature=1), last])


def test_a_saved_reply_with_placeholders_fails_with_no_model():
    report = audit(REPLIES / "llamacpp_completions_logprobs_spec_on.json")
    assert verdicts(report)["logprobs[placeholder]"] == "fail"


def test_tempered_logprobs_fail_only_where_raw_ones_are_required(run):
    model = pair().precise
    reported = logprobs.tempered_on_all_rows(logprobs.Reporter(model), logprobs.mixed_batch(model))
    rows = [line.model_dump(exclude_defaults=True) for line in reported]
    assert verdicts(run(rows))["logprobs[values]"] == "pass"
    assert verdicts(run(rows, convention="raw"))["logprobs[values]"] == "fail"


def test_a_local_decoder_is_audited(tmp_path):
    audit("reference", model=pair(), dtype="float32").assert_passed()
    (tmp_path / "mine.py").write_text(
        "def decode(target_fn, prompt, max_new_tokens, temperature):\n"
        "    for _ in range(max_new_tokens):\n"
        "        prompt.append(int(target_fn(prompt)[-1].argmax()))\n"
        "    return prompt[-max_new_tokens:]\n"
    )
    assert verdicts(audit(f"{tmp_path}/mine.py:decode", model=pair()))["distribution"] == "fail"


def test_a_function_is_audited_against_a_model_in_memory():
    def too_hot(target, prompt, max_new_tokens, temperature, seed):
        return reference.decode_plain(target, prompt, max_new_tokens, temperature=2.0, seed=seed)

    assert verdicts(audit(too_hot, model=toy_model(16)))["distribution"] == "fail"
    with pytest.raises(UsageError, match="model="):
        audit(too_hot)
    with pytest.raises(UsageError, match="not dict"):
        audit({}, model=toy_model(16))


def test_a_transformers_model_is_audited_through_its_own_generate():
    model = toy_model(16, dtype=torch.bfloat16)
    audit(model).assert_passed()
    assert model.dtype == torch.bfloat16
    assert audit(model, model=toy_model(16, noise=0.7)).verdict == "fail"


@pytest.mark.parametrize("temperature", [1, 1.5])
def test_shards_give_the_verdicts_of_one_process(save, temperature):
    path = save([*lines(temperature, temperature=1), *lines(0, 4, temperature=0)])
    parts = [audit_shard(path, shard=(index, 2), model=pair()) for index in (1, 0)]
    merged = merge_audit(json.loads(json.dumps(parts)))
    assert verdicts(merged) == verdicts(audit(path, model=pair()))


def test_alpha_is_shared_out_in_full():
    assert sum(SHARES.values()) == pytest.approx(1)


@pytest.mark.parametrize("chance", [0.01, 0.2, 0.7])
def test_the_allowance_for_losses_covers_what_they_could_add(chance):
    requests, alpha = 200, 0.02
    losses = np.random.default_rng(0).negative_binomial(requests, 1 - chance, 2000)
    allowed = [math.log(alpha / 2) - log_alpha_after(count, alpha) for count in losses]
    assert np.mean(np.array(allowed) < -requests * math.log1p(-chance)) <= alpha / 2


def invoke(*words):
    return CliRunner().invoke(app, ["audit", *map(str, words)])


def test_the_command_exits_with_the_verdict(save, folder, tmp_path):
    out = tmp_path / "report.json"
    result = invoke(save(lines(1.5)), "--model", folder, "--set", "temperature=1", "--json", out)
    assert result.exit_code == 1, result.output
    replay = json.loads(out.read_text())["findings"][0]["replay"]
    assert replay == f"losscheck audit {tmp_path}/saved.jsonl --model {folder} --set temperature=1"


def test_no_key_reaches_any_output(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-in-env")
    files = {flag: tmp_path / flag for flag in ("json", "html", "record")}
    flags = [word for flag, path in files.items() for word in (f"--{flag}", path)]
    with serving(StandIn(key="secret-in-env", forced={"temperature": 3})) as url:
        url = url.replace("//", "//me:secret-in-url@") + "/v1?token=secret-in-query"
        result = invoke(url, "--model", folder, *flags)
    assert result.exit_code == 1, result.output
    assert "secret-in" not in result.output + "".join(path.read_text() for path in files.values())


def test_an_unasked_recording_is_kept_only_if_the_audit_is_cut_short(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    stand_in = StandIn()
    with serving(stand_in) as url:
        assert invoke(url, "--model", folder, "--max-tokens", 50).exit_code == 3
        assert not list(tmp_path.glob("losscheck-*"))
        stand_in.requests.clear()
        stand_in.trouble = lambda number, tokens: (400, {}) if number > 35 else None
        result = invoke(url, "--model", folder)
    (kept,) = tmp_path.glob("losscheck-*/audit.jsonl")
    assert (result.exit_code, f"--record {kept} --resume" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["missing.jsonl"], "no such file"),
        (["ftp://127.0.0.1"], "http://"),
        (["reference"], "--model"),
        (["plain", "--set", "heat=1"], "unknown setting"),
        (["plain", "--set", "top_p=2"], "top_p"),
        (["plain", "--dtype", "int4"], "unknown dtype"),
        (["plain", "--max-tokens", "0"], "max_tokens"),
        (["plain", "--resume"], "--record"),
        (["plain", "--convention", "cooked"], "unknown convention"),
    ],
)
def test_bad_usage_exits_with_2_and_names_the_cause(words, named):
    result = invoke(*words)
    assert (result.exit_code, named in result.output) == (2, True), result.output
