"""No local model: the sides' own logprobs, from files and from servers."""

import numpy as np
import pytest

from tests.diagnose import lab
from tests.diagnose.lab import causes, verdicts
from tests.subjects.stand_in import StandIn, serving

PROMPTS = ("--prompt", "the rain in", "--prompt", "a tin", "--max-new-tokens", "8")


def line(token, gap, **fields):
    """One token, chosen from a list in which token 2 lies `gap` nats below token 1."""
    logits = np.array([0, -gap, -9.13, -9.71])
    listed = dict(enumerate((logits - np.logaddexp.reduce(logits)).tolist(), 1))
    own = {"token_ids": [token], "logprobs": [listed.get(token)], "top_logprobs": [listed]}
    return [{"prompt_token_ids": [5], "settings": {"temperature": 0}} | own | fields]


def bare(token):
    return [{"prompt_token_ids": [5], "token_ids": [token]}]


@pytest.mark.parametrize(
    ("gap", "flags", "cause"),
    [
        (0.0, (), "tie"),
        (0.125, (), "rounding"),
        (0.6, (), "unknown"),
        (3.0, (), "fault"),
        (0.125, ("--dtype", "float32"), "fault"),
        (3.0, ("--logit-tolerance", "4"), "rounding"),
    ],
)
def test_the_baselines_margin_decides(judge, gap, flags, cause):
    (found,) = judge(line(1, gap), bare(2), *flags, model=None).report["divergences"]
    assert (found["cause"], found["margin"]) == (cause, pytest.approx(gap))


@pytest.mark.parametrize(
    ("baseline", "exit_code"),
    [
        (bare(1), 3),
        (line(1, 5, logprobs=[-4.0]), 1),
        (line(1, 5, top_logprobs=[{1: 0.0, 2: -9999.0}], logprobs=[0.0]), 3),
        (line(1, 5, top_logprobs=[{1: 12.0, 2: 7.0}], logprobs=None), 1),
        (line(1, 5, settings={"temperature": 0, "repetition_penalty": 1.3}), 3),
    ],
    ids=["none", "inconsistent", "after the sampler", "logits", "penalised"],
)
def test_logprobs_that_cannot_be_believed_settle_nothing(judge, baseline, exit_code):
    """Those that are malformed fail `logprobs`."""
    result = judge(baseline, bare(2), model=None)
    assert (result.exit_code, causes(result.report)) == (exit_code, [(0, "unknown", None)])


def test_a_token_below_the_whole_list_is_a_fault_of_unknown_size(judge):
    (found,) = judge(line(1, 0.1), bare(77), model=None).report["divergences"]
    assert (found["cause"], found["margin"]) == ("fault", None)


def test_servers_that_read_different_prompts_are_not_at_fault(judge):
    sides = line(1, 5, prompt_token_count=1), line(2, -5, prompt_token_count=2)
    assert causes(judge(*sides, model=None).report) == [(0, "unknown", None)]


def test_a_baseline_can_be_condemned_by_its_own_list(judge):
    assert causes(judge(line(2, 3), bare(1), model=None).report) == [(0, "fault", "baseline")]


def test_coarse_logits_raise_the_limit(judge):
    coarse = line(1, 0, top_logprobs=[{1: -0.3, 2: -2.3, 3: -3.3}], logprobs=None)
    assert causes(judge(coarse, bare(2), model=None).report) == [(0, "unknown", None)]


def test_a_near_tie_on_one_side_only_is_not_rounding(judge):
    assert causes(judge(line(1, 0.1), line(2, -6), model=None).report) == [(0, "unknown", None)]


def test_a_side_that_passes_over_its_own_best_is_never_passed(judge):
    result = judge(line(1, 0.1), line(2, 0.1), model=None)
    assert verdicts(result.report)["greedy[candidate]"] == "inconclusive"


def test_the_control_widens_the_allowance(judge, tmp_path):
    control = lab.write(tmp_path / "control.jsonl", line(1, 1.3))
    result = judge(line(1, 0.6), bare(2), "--control", control, model=None)
    assert (result.exit_code, causes(result.report)) == (0, [(0, "rounding", None)])


def takes_drafts(p, q):
    return q


@pytest.mark.parametrize("dialect", ["vllm", "llama.cpp", "generic"])
@pytest.mark.parametrize("local", [False, True])
def test_two_servers(dialect, local, speaking):
    flags = (*PROMPTS, "--dtype", "float32", *(("--model", speaking) if local else ()))
    with (
        serving(StandIn(dialect)) as plain,
        serving(StandIn(dialect, speculation="on", hides_eos=True)) as honest,
        serving(StandIn(dialect, speculation="on", distribution=takes_drafts)) as faulty,
    ):
        assert lab.run("--baseline", plain, "--candidate", honest, *flags).exit_code == 0
        result = lab.run("--baseline", plain, "--candidate", faulty, *flags)
    assert result.exit_code == 1
    assert {side for _, _, side in causes(result.report)} == {"candidate"}
    assert local or any("Plain against plain" in note for note in result.report["notes"])


def test_a_server_that_never_drafts_is_inconclusive():
    with serving(StandIn()) as plain, serving(StandIn(speculation="idle")) as idle:
        result = lab.run("--baseline", plain, "--candidate", idle, *PROMPTS)
    assert (result.exit_code, verdicts(result.report)["greedy[speculation]"]) == (3, "inconclusive")


def test_each_concurrency_is_judged_and_no_key_is_replayed():
    with serving(StandIn()) as plain, serving(StandIn(distribution=takes_drafts)) as faulty:
        sides = ("--baseline", plain, "--candidate", f"{faulty}?api_key=hush")
        result = lab.run(*sides, *PROMPTS, "--concurrency", "1,2", "--dtype", "float32")
    assert verdicts(result.report)["greedy[divergences, concurrency=2]"] == "fail"
    assert len(result.report["divergences"]) == 2
    assert "hush" not in result.stdout + result.stderr


@pytest.mark.parametrize("dialect", ["llama.cpp", "generic"])
@pytest.mark.parametrize("chat", [(), ("--chat",)])
def test_each_side_can_be_recorded_at_its_own_time(tmp_path, dialect, chat):
    first, second = tmp_path / "off.jsonl", tmp_path / "on.jsonl"
    with serving(StandIn(dialect)) as url:
        flags = ("--baseline", url, "--save-baseline", first, "--record-only", *PROMPTS, *chat)
        assert lab.run(*flags).exit_code == 3
    with serving(StandIn(dialect, speculation="on")) as url:
        flags = ("--baseline", first, "--candidate", url, "--save-candidate", second)
        if chat:
            lab.assert_refused(lab.run(*flags), "--chat")
        assert lab.run(*flags, *chat).exit_code == 0
    assert lab.run("--baseline", first, "--candidate", second).exit_code == 0


def test_a_candidate_that_passes_over_its_own_best_is_not_put_down_to_rounding(judge):
    report = judge(line(1, 0.125), line(2, 0.125), model=None).report
    assert [found["cause"] for found in report["divergences"]] == ["unknown"]


def test_a_fault_in_a_file_with_no_temperature_asks_whether_it_was_sampled(judge):
    (found,) = judge(line(1, 3.0), bare(2), model=None).report["divergences"]
    assert found["next_step"].startswith("First check that the candidate was asked for temp")


@pytest.mark.parametrize(
    ("text", "verdict"),
    [("a tin", "pass"), (" a tin</s>", "pass"), ("a t", "pass"), ("the rain", "inconclusive")],
)
def test_equal_ids_do_not_hide_texts_that_differ(judge, text, verdict):
    report = judge(line(1, 5, text="a tin"), line(1, 5, text=text), model=None).report
    assert report["verdict"] == verdict
