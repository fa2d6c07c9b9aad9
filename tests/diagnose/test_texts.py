"""Outputs saved as text."""

import pytest

from tests.diagnose import lab
from tests.diagnose.lab import causes, decode, straying
from tests.subjects import toy_language


def spelled(prompt, gaps=None, budget=14):
    """A line with only text, and whether that text tokenises back to its ids."""
    pair = toy_language.pair()
    ids = pair.tokenizer.encode(prompt)
    tokens = decode(pair.precise, [ids], budget, straying(gaps or {}))[0]["token_ids"]
    text = pair.tokenizer.decode(tokens)
    return {"prompt": prompt, "text": text}, pair.tokenizer.encode(text) == tokens


def first(wanted):
    letters = toy_language.LETTERS
    return next(a + b for a in letters for b in letters if wanted(a + b))


@pytest.fixture(scope="module")
def prompt():
    return first(lambda text: spelled(text)[1] and spelled(text, {5: 3.0})[1])


def test_a_fault_in_text_is_found(judge, speaking, prompt):
    result = judge([spelled(prompt)[0]], [spelled(prompt, {5: 3.0})[0]], model=speaking)
    assert (result.exit_code, causes(result.report)) == (1, [(5, "fault", "candidate")])


def test_two_plain_texts_take_the_prompt_given(speaking, prompt, tmp_path):
    for name, gaps in (("a.txt", {}), ("b.txt", {5: 3.0})):
        (tmp_path / name).write_text(spelled(prompt, gaps)[0]["text"] + "\n")
    files = ("--baseline", tmp_path / "a.txt", "--candidate", tmp_path / "b.txt")
    assert lab.run(*files, "--model", speaking, "--prompt", prompt).exit_code == 1
    lab.assert_refused(lab.run(*files, "--model", speaking), "--prompt")
    alone = lab.run(*files)
    assert (alone.exit_code, alone.report["divergences"][0]["cause"]) == (3, "unknown")


def test_text_that_tokenises_to_other_ids_passes(judge, speaking):
    line, _ = spelled(first(lambda text: not spelled(text)[1]))
    assert judge([line], [line], "--dtype", "float32", model=speaking).exit_code == 0


def test_a_missing_chat_template_is_no_fault(judge, speaking):
    text = first(lambda text: spelled(f"user {text} bot")[1])
    line = spelled(f"user {text} bot")[0] | {"prompt": text}
    assert judge([line], [line], model=speaking).exit_code == 3
    assert judge([line], [line], "--chat", model=speaking).exit_code == 0
