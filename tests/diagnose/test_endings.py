"""One output is a prefix of the other."""

import pytest

from tests.diagnose.lab import EOS, causes, decode, prompts, target, verdicts


def line(length, **settings):
    lines = decode(target(), prompts(9), 8)
    whole = next(one for one in lines if len({EOS, *one["token_ids"]}) == 9)  # nothing repeats
    whole["token_ids"] = whole["token_ids"][:length]
    return whole | {"settings": {"temperature": 0} | settings}


@pytest.fixture(scope="module")
def ending_at_eos():
    """A line that runs 3 tokens past the model's EOS, and the same line cut there."""
    lines = decode(target(), prompts(60), 20)
    found = next(one for one in lines if EOS in one["token_ids"][2:-3])
    stop = found["token_ids"].index(EOS) + 1
    return tuple(found | {"token_ids": found["token_ids"][:end]} for end in (stop + 3, stop))


@pytest.mark.parametrize("model", [{}, {"model": None}])
def test_an_overrun_of_the_budget(judge, model):
    result = judge([line(6, max_new_tokens=6)], [line(8, max_new_tokens=6)], **model)
    assert causes(result.report) == [(6, "fault", "candidate")]
    assert result.report["divergences"][0]["baseline_token"] is None
    assert verdicts(result.report)["length[candidate]"] == "fail"


@pytest.mark.parametrize("name", ["eos_token_ids", "stop_sequences"])
def test_an_overrun_of_a_stop(judge, name):
    tokens = line(4)["token_ids"]
    stop = {name: tokens[-1:] if name == "eos_token_ids" else [tokens[-2:]]}
    result = judge([line(7, **stop)], [line(4, **stop)])
    assert causes(result.report) == [(4, "fault", "baseline")]
    assert verdicts(result.report)["stopping[baseline]"] == "fail"


def test_an_overrun_that_both_sides_share(judge):
    assert judge([line(8, max_new_tokens=6)], [line(8, max_new_tokens=6)]).exit_code == 1


@pytest.mark.parametrize("told", [{}, {"finish_reason": "stop"}, {"finish_reason": "length"}])
@pytest.mark.parametrize("length", [0, 5])
def test_an_early_stop(judge, told, length):
    result = judge([line(8, max_new_tokens=8)], [line(length, max_new_tokens=8) | told])
    assert (result.exit_code, causes(result.report)) == (1, [(length, "fault", "candidate")])


@pytest.mark.parametrize("budgets", [({}, {}), ({"max_new_tokens": 8}, {"max_new_tokens": 5})])
def test_lengths_that_nothing_condemns_are_unknown(judge, budgets):
    result = judge([line(8, **budgets[0])], [line(5, **budgets[1])])
    assert (result.exit_code, causes(result.report)) == (3, [(5, "unknown", None)])


def test_running_past_the_models_own_eos(judge, ending_at_eos):
    long, short = ending_at_eos
    assert judge([short], [short]).exit_code == 0
    report = judge([short], [long | {"settings": {"temperature": 0}}]).report
    assert causes(report) == [(len(short["token_ids"]), "fault", "candidate")]


def test_a_server_may_leave_its_eos_out(judge, ending_at_eos):
    _, shown = ending_at_eos
    hidden = shown | {"token_ids": shown["token_ids"][:-1], "finish_reason": "stop"}
    result = judge([shown], [hidden])
    assert (result.exit_code, result.report["divergences"]) == (0, [])


def test_no_tokens_show_nothing(judge):
    assert judge([line(0)], [line(0)]).exit_code == 3
    assert judge([line(0)], [line(0)], model=None).exit_code == 3
