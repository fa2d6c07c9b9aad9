import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from losscheck.probes import tokens
from losscheck.subjects.stand_in_ids import FIRST_STAND_IN
from losscheck.subjects.token_ids import with_ids
from losscheck.transcript import Generation
from tests.subjects.toy_language import BOS, byte_level_tokenizer, tokenizer

# The bytes of "é" are C3 A9, and those of "è" C3 A8.
ACCENTS = byte_level_tokenizer(["<s>", "</s>", "a", "Ġa", "Ã", "©", "¨", "Ġ"], [("Ġ", "a")])


def spelled(texts, text, **fields):
    logprobs = [-1.0] * len(texts)
    return Generation(
        prompt_token_ids=[2], token_texts=texts, text=text, logprobs=logprobs, **fields
    )


def test_spelled_tokens_keep_their_own_boundaries():
    found = with_ids(spelled([" ", "a"], " a"), ACCENTS)
    assert (found.token_ids, found.retokenised) == ([7, 2], False)


@pytest.mark.parametrize(
    "texts", [[" a", "\ufffd", "\ufffd"], ["Ġa", "Ã", "¨"], [" a", "\xc3", "\xa8"]]
)
def test_partial_characters_are_told_apart_by_the_text(texts):
    found = with_ids(spelled(texts, " aè"), ACCENTS)
    assert (found.token_ids, found.output_is_exact) == ([3, 4, 6], True)


def test_an_invalid_byte_ends_what_is_known():
    found = with_ids(spelled(["a", "\ufffd", "a"], "a\ufffda"), ACCENTS)
    assert (found.retokenised, found.exact_tokens, found.token_ids[0]) == (True, 1, 2)
    assert found.logprobs == [-1.0] + [None] * (len(found.token_ids) - 1)


def test_alternatives_stop_above_the_first_doubtful_one():
    table = {"a": -1.0, "\ufffd": -2.0, " a": -3.0}
    found = with_ids(spelled(["a"], "a", top_logprobs_by_text=[table]), ACCENTS)
    assert found.top_logprobs == [{2: -1.0}]


def test_pieces_that_lose_their_space_when_decoded_alone():
    backend = Tokenizer(models.BPE({"▁": 0, "a": 1, "▁a": 2}, [("▁", "a")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    pieces = PreTrainedTokenizerFast(tokenizer_object=backend)
    for texts in (["a", "a"], ["a", " a"], ["a", "▁a"]):
        assert with_ids(spelled(texts, "a a"), pieces).token_ids == [1, 2]
    assert with_ids(Generation(prompt_token_ids=[2], text="a a"), pieces).token_ids == [1, 2]


def test_text_alone_is_marked_as_retokenised():
    found = with_ids(Generation(prompt="a", text=" a"), ACCENTS)
    assert (found.prompt_token_ids, found.token_ids) == ([2], [3])
    assert found.retokenised and not found.output_is_exact


@pytest.mark.parametrize(("count", "bos", "guessed"), [(2, [], False), (3, [BOS], True)])
def test_the_subjects_count_confirms_a_prompt_or_shows_a_bos(count, bos, guessed):
    line = Generation(prompt="a b", token_ids=[4], prompt_token_count=count)
    found = with_ids(line, tokenizer())
    assert found.prompt_token_ids == bos + tokenizer().encode("a b")
    assert (found.retokenised, found.output_is_exact) == (guessed, True)


def test_with_no_tokenizer_equal_spellings_get_equal_stand_ins():
    line = spelled(["x", "y"], "xy", top_logprobs_by_text=[{"x": -1.0, "y": -2.0}, None])
    found = with_ids(line, None)
    assert list(found.top_logprobs[0]) == found.token_ids
    assert min(found.token_ids) >= FIRST_STAND_IN


@pytest.mark.parametrize(
    ("ids", "text"),
    [
        ([3, 2], "aa"),  # the first space is stripped
        ([2, BOS, 2, 1], "aa"),
        ([2, BOS, 2], "a<s>a</s>"),
        ([2, 4], "a"),  # the budget ends inside a character
        ([2, 4, 5, 3], "aé"),  # a stop string is cut
        ([2], "the prompt a"),
    ],
)
def test_ids_that_spell_the_text_are_kept(ids, text):
    found = with_ids(Generation(prompt_token_ids=[2], token_ids=ids, text=text), ACCENTS)
    assert (found.token_ids, found.output_is_exact, found.mismatch) == (ids, True, None)


def test_ids_that_spell_another_text_give_way_to_it():
    line = Generation(prompt_token_ids=[2], token_ids=[2, 4, 5], text="aè", logprobs=[-1.0] * 3)
    found = with_ids(line, ACCENTS)
    assert (found.token_ids, found.output_is_exact) == ([2, 4, 6], False)
    assert (found.mismatch, found.logprobs) == ("ids", None)


def test_on_a_probe_text_is_ids_unless_tokens_may_be_missing_from_it():
    backend = Tokenizer.from_str(json.dumps(tokens.tokenizer_json()))
    probes = PreTrainedTokenizerFast(tokenizer_object=backend)
    found = with_ids(Generation(prompt="ab", text="cd"), probes)
    assert (found.prompt_token_ids, found.token_ids) == ([97, 98], [99, 100])
    assert found.output_is_exact and not found.retokenised
    for settings in ({"stop": ["e"]}, {"ignore_eos": True}):
        line = Generation(prompt="ab", text="cd", settings=settings)
        assert not with_ids(line, probes).output_is_exact


def test_an_ordinary_piece_is_preferred_to_the_byte_that_it_spells():
    pieces = {"<0x2E>": 0, ".": 1, "▁a": 2, "<0x0A>": 3}
    backend = Tokenizer(models.BPE(pieces, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    found = with_ids(
        spelled([" a", ".", "\n"], " a.\n"), PreTrainedTokenizerFast(tokenizer_object=backend)
    )
    assert (found.token_ids, found.output_is_exact) == ([2, 1, 3], True)


def test_with_no_tokenizer_short_or_unsorted_lists_are_not_used():
    tables = [
        {"x": -1.0, "z": -2.0, "y": -3.0},
        {"x": -1.0, "z": -2.0},
        {"z": -3.0, "x": -1.0, "y": -2.0},
        {"x": 0.0},  # all that a filter leaves
    ]
    found = with_ids(spelled(["x"] * 4, "xxxx", top_logprobs_by_text=tables), None)
    assert [table is not None for table in found.top_logprobs] == [True, False, False, True]
    assert found.top_logprobs_by_text == [tables[0], None, None, tables[3]]
