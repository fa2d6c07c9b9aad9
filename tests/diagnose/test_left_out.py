"""What is no output never passes, and nothing is left out in silence."""

import pytest

from tests.diagnose import lab
from tests.diagnose.lab import causes, verdicts

NGINX = "<html>\r\n<head><title>502 Bad Gateway</title></head>\r\n<body>nginx</body>\r\n</html>"


def on_text(tmp_path, text):
    (path := tmp_path / "saved.txt").write_text(text)
    return lab.run("--baseline", path, "--candidate", path)


@pytest.mark.parametrize(
    "text",
    [
        '{"detail":"Not Found"}',
        '{"object": "error", "message": "no such model", "code": 404}',
        '{"message": "Unauthorized"}',
        NGINX,
        "<!DOCTYPE html><html><head><title>Error</title></head><pre>Cannot POST /</pre></html>",
        "Internal Server Error",
        "404 page not found\n",
        "error code: 1020",
        "curl: (7) Failed to connect",
    ],
)
def test_a_saved_error_is_no_output(tmp_path, text):
    result = on_text(tmp_path, text)
    assert result.exit_code == 2
    assert result.report is None or result.report["coverage"][0]["answered"] == 0


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "message": "hello"}',
        "<html><head><title>My cat</title></head></html>",
        "Not found in any dictionary, the word spread anyway.",
        "404",
    ],
)
def test_what_a_model_may_write_is_an_output(tmp_path, text):
    assert on_text(tmp_path, text).exit_code == 0


def said(text, **more):
    return {"prompt": "a", "text": text, "settings": {"temperature": 0}} | more


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("text", ["", " \n"])
def test_two_empty_outputs_show_nothing(judge, speaking, with_model, text):
    result = judge([said(text)], [said(text)], model=with_model and speaking)
    assert (result.exit_code, verdicts(result.report)["greedy[divergences]"]) == (3, "inconclusive")


@pytest.mark.parametrize(("good", "exit_code"), [(1, 3), (20, 0)])
def test_a_pair_that_is_left_out_is_counted_and_named(judge, good, exit_code):
    lines = [said("fine")] * good + [said("")] * 2
    result = judge(lines, lines, model=None)
    (counts,) = result.report["coverage"]
    (warning,) = [each for each in result.report["findings"] if each["verdict"] == "warning"]
    assert (result.exit_code, counts["sent"], counts["judged"]) == (exit_code, good + 2, good)
    assert warning["details"]["prompts"] == [good, good + 1]


def test_one_error_among_many_outputs_forbids_a_pass(judge):
    lines = [said("fine")] * 20 + [said(NGINX)]
    assert verdicts(judge(lines, lines, model=None).report)["greedy[left out]"] == "inconclusive"


def test_prompts_keep_their_numbers_after_one_is_left_out(judge):
    report = judge([said(""), said("x")], [said(""), said("y")], model=None).report
    assert [each["prompt_index"] for each in report["divergences"]] == [1]


def chat(thought, answer):
    message = {"role": "assistant", "content": answer, "reasoning_content": thought}
    reply = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
    request = {"messages": [{"role": "user", "content": "a"}], "temperature": 0}
    return {"request": request, "response": reply}


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize("answer", ["yes", ""])
def test_reasoning_is_compared(judge, speaking, with_model, answer):
    first, model = [chat("let me think", answer)], with_model and speaking
    assert judge(first, first, model=model).exit_code == 0
    result = judge(first, [chat("let me see", answer)], model=model)
    assert (result.exit_code, causes(result.report)) == (3, [(2, "unknown", None)])
