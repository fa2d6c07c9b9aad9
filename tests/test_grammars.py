import json
import re
from collections import Counter
from itertools import product

import pytest
import torch

from losscheck.errors import UsageError
from losscheck.grammars import Choice, Pattern
from losscheck.settings import ORDERS, Settings, distinct_orders, probabilities

A, B, C, EOS = *b"abc", 1
GRAMMARS = [Choice(["ab", "a", "cab"], [EOS]), Pattern(["ab", "c", "abc"], [EOS])]


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_the_mask_allows_exactly_what_the_regex_matches(grammar):
    for length in range(5):
        for text in map("".join, product("abc", repeat=length)):
            ids = [*text.encode(), EOS]
            legal = all(token in grammar.allowed(ids[:at]) for at, token in enumerate(ids))
            assert legal == bool(re.fullmatch(grammar.regex(), text)), text


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_a_grammar_is_saved_as_plain_json(grammar):
    settings = Settings(top_k=2, grammar=grammar, order="llama.cpp", penalty_window=9)
    assert Settings.from_mapping(json.loads(json.dumps(settings.stated()))) == settings


@pytest.mark.parametrize(
    "saved", ['root ::= "a"', {"choice": ["a"]}, {"choice": ["a|b"], "eos_token_ids": [1]}]
)
def test_any_other_grammar_is_refused(saved):
    with pytest.raises(UsageError, match="grammar"):
        Settings(grammar=saved)


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("vllm", {B: 0.6, C: 0.4}),
        # The first draw is A or B, at 5 to 3. After A, it is B or C, at 3 to 2.
        ("llama.cpp", {B: 3 / 8 + 5 / 8 * 0.6, C: 5 / 8 * 0.4}),
    ],
)
def test_each_engine_applies_the_mask_in_its_own_way(order, expected):
    chances = torch.full((128,), 1e-9)
    chances[[A, B, C]] = torch.tensor([0.5, 0.3, 0.2])
    settings = Settings(top_k=2, grammar=Pattern(["bc"], [EOS]), order=order)
    p = probabilities(chances.log(), settings, [([A], [])])
    assert p.tolist() == pytest.approx([Counter(expected)[token] for token in range(128)])
    groups = distinct_orders(settings, ORDERS)
    assert "llama.cpp" not in groups["transformers"]
