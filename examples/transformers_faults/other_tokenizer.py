"""Sampling with an assistant that has another tokenizer does not follow the target.

transformers prunes the assistant's head to the shared tokens in the order of `get_vocab()`, then
reads the pruned logits as if they were in the order of their ids. Drafts are verified against a
shuffled q. A fast tokenizer lists its vocabulary in hash order; here the order is fixed, so that
the result repeats. Listing it by id cures the fault, which confirms the cause.
"""

from functools import cache, partial

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import losscheck
from losscheck.models.toy import toy_model
from losscheck.subjects.transformers_generate import assisted


def tokenizer_of(size, by_id):
    words = [(f"w{index}", index) for index in range(size)]

    class Listed(PreTrainedTokenizerFast):
        def get_vocab(self):
            return dict(words if by_id else reversed(words))

    backend = Tokenizer(models.WordLevel(dict(words), unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Listed(tokenizer_object=backend)


@cache  # transformers prunes an assistant in place, once for each pair of tokenizers
def assistant_for(size, by_id):
    """An assistant that knows one word more than the target does."""
    return {
        "draft": toy_model(size + 1, seed=1),
        "tokenizer": tokenizer_of(size, by_id),
        "assistant_tokenizer": tokenizer_of(size + 1, by_id),
    }


def faulty(target, prompt, max_new_tokens, by_id=False):
    assistant = assistant_for(target.config.vocab_size, by_id)
    return assisted(target, prompt=prompt, max_new_tokens=max_new_tokens, **assistant)


cured = partial(faulty, by_id=True)


def check(subject):
    return losscheck.check_decoder(subject, only="distribution[plain]")


if __name__ == "__main__":
    print(check(faulty), check(cured), sep="\n\n")
