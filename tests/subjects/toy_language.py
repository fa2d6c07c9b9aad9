"""A toy model with a small byte-level tokenizer, for the stand-in server to serve."""

import functools
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from losscheck.models.loading import ModelCopies
from losscheck.models.toy import Toy, toy_model

TEMPLATE = "{% for m in messages %}user {{ m['content'] }} {% endfor %}bot"
LETTERS = string.ascii_lowercase
MERGES = [("Ġ", letter) for letter in LETTERS] + [("t", "h"), ("e", "r"), ("i", "n")]
PIECES = ["<s>", "</s>", "Ġ", *LETTERS, *("".join(pair) for pair in MERGES)]
BOS, EOS = 0, 1
TOY = Toy(len(PIECES))
DRAFT = Toy(len(PIECES), noise=0.7)


def byte_level_tokenizer(pieces, merges=()):
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@functools.cache
def tokenizer():
    return byte_level_tokenizer(PIECES, MERGES)


def draft_pair():
    return ModelCopies.of(toy_model(DRAFT.vocabulary, noise=DRAFT.noise), tokenizer(), "draft")


@functools.cache
def pair():
    model = toy_model(TOY.vocabulary)
    model.config.eos_token_id = EOS
    return ModelCopies.of(model, tokenizer(), "toy")
