"""The judge of endings, which every command calls."""

import pytest

from losscheck.judges.endings import Limits, hides_its_stop, judge_endings
from losscheck.transcript import Generation
from tests.subjects.toy_language import EOS, byte_level_tokenizer, pair, tokenizer


def output(count=5, prompt=4, reason="length", text=None, **settings):
    return Generation(
        prompt_token_ids=[3] * prompt,
        token_ids=[4] * count if isinstance(count, int) else count,
        text=text,
        settings={"max_new_tokens": 20} | settings,
        finish_reason=reason,
    )


def verdicts(*outputs, limits=None):
    return {f.check: f.verdict for f in judge_endings(iter(outputs), limits or Limits())}


@pytest.mark.parametrize(
    ("outputs", "limits", "verdict"),
    [
        ([output()], Limits(), "fail"),
        ([output(0)], Limits(), "fail"),
        ([output(stop=["x"])], Limits(), "fail"),
        ([output(20)], Limits(), "pass"),
        ([output(reason="cancelled")], Limits(), "pass"),
        ([output(reason="stop")], Limits(), "pass"),
        ([output(reason=None)], Limits(), "warning"),
        ([output([4, EOS])], Limits([EOS]), "pass"),
        ([output(prompt=2040)], Limits(context=2048), "pass"),
        ([output(prompt=2040)], Limits(context=4096), "fail"),
        ([output(prompt=2040)], Limits(), "warning"),
        ([output(prompt=2040), output(20, prompt=2100)], Limits(), "fail"),
        ([output(prompt=700)], Limits(), "fail"),
        ([output(5, prompt=35), output(9, prompt=31)], Limits(), "warning"),
        ([output(5, prompt=35), output(5, prompt=31)], Limits(), "fail"),
        ([output(prompt=0)], Limits(), "warning"),
        ([output(text="bbbbb")], Limits(tokenizer=tokenizer()), "fail"),
        ([output(text="bbbbb and more")], Limits(tokenizer=tokenizer()), "warning"),
    ],
)
def test_a_short_reply_fails_where_the_context_has_room(outputs, limits, verdict):
    assert verdicts(*outputs, limits=limits)["length"] == verdict


def test_the_models_context_is_a_limit_too():
    assert verdicts(output(prompt=507), limits=Limits.of(pair())) == {"length": "pass"}


def test_the_models_eos_binds_only_a_subject_that_is_said_to_stop_there():
    line = output([4, EOS, 4], max_new_tokens=3)
    assert verdicts(line, limits=Limits([EOS])) == {"length": "pass"}
    assert verdicts(line, limits=Limits([EOS], stops_at_eos=True))["stopping"] == "fail"


@pytest.mark.parametrize(
    ("tokens", "fails"), [([4, 4, EOS], True), ([4, 4], True), ([4, 4, 4, EOS], False), (3, False)]
)
def test_a_stop_under_the_minimum(tokens, fails):
    line = output(tokens, reason="stop", min_new_tokens=3)
    assert (verdicts(line, limits=Limits([EOS])).get("stopping") == "fail") == fails


@pytest.mark.parametrize(
    ("text", "settings", "verdict"),
    [
        ("abxy", {}, "pass"),
        ("abxyc", {}, "fail"),
        ("xyabc", {"min_new_tokens": 3}, "pass"),
        ("abcxyd", {"min_new_tokens": 3}, "fail"),
    ],
)
def test_stop_strings(text, settings, verdict):
    line = output(tokenizer().encode(text), reason="stop", stop=["xy"], **settings)
    assert verdicts(line, limits=Limits(tokenizer=tokenizer()))["stopping"] == verdict


def test_a_stop_string_may_wait_for_the_end_of_a_character():
    limits = Limits(tokenizer=byte_level_tokenizer(["<s>", "</s>", "xÃ", "©", "a"]))
    lines = [output(ids, reason="stop", stop=["x"]) for ids in ([4, 2, 3], [4, 2, 3, 4])]
    assert [verdicts(line, limits=limits)["stopping"] for line in lines] == ["pass", "fail"]


@pytest.mark.parametrize("text", ["a" * 4000, "a" * 2000 + "xy" + "a" * 2000])
def test_a_long_line_is_not_decoded_at_every_token(text):
    decoded = []

    class Counting:
        def __len__(self):
            return len(tokenizer())

        def decode(self, ids, **options):
            decoded.append(len(ids))
            return tokenizer().decode(ids, **options)

    line = output(tokenizer().encode(text), max_new_tokens=len(text), stop=["xy"])
    found = verdicts(line, limits=Limits(tokenizer=Counting()))
    assert (found["stopping"] == "fail") == ("xy" in text)
    assert sum(decoded) < 30 * len(text)


@pytest.mark.parametrize(
    ("line", "hidden"),
    [
        (output(reason="stop"), True),
        (output(reason=None), True),
        (output([4, EOS], reason="stop"), False),
        (output(20, reason="stop"), False),
        (output(reason="length"), False),
        (output(reason="cancelled"), False),
    ],
)
def test_a_hidden_stop(line, hidden):
    assert hides_its_stop(line, Limits([EOS])) == hidden
