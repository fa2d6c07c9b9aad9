"""Assisted generation runs past a stopping criterion other than EOS or length.

The criteria are tested once for each block of accepted tokens, on its last token. The same
criterion works in plain decoding, where every block is one token. Testing each token of the block
and cutting the output there cures the fault, which confirms the cause.
"""

import torch
from transformers import StoppingCriteria

import losscheck
from losscheck.subjects.transformers_generate import assisted, plain


def ends(output, stop_sequences):
    return any(output[-len(stop) :] == stop for stop in stop_sequences)


def first_stop(output, stop_sequences):
    lengths = range(1, len(output) + 1)
    return next((n for n in lengths if ends(output[:n], stop_sequences)), None)


class Stop(StoppingCriteria):
    def __init__(self, prompt, stop_sequences, test=ends):
        self.start, self.stop_sequences, self.test = len(prompt), stop_sequences, test

    def __call__(self, input_ids, scores, **kwargs):
        stopped = self.test(input_ids[0, self.start :].tolist(), self.stop_sequences)
        return torch.tensor([bool(stopped)], device=input_ids.device)


def faulty(target, draft, prompt, max_new_tokens, stop_sequences):
    criteria = [Stop(prompt, stop_sequences)]
    return assisted(target, draft, prompt, max_new_tokens, stopping_criteria=criteria)


def without_assistant(target, prompt, max_new_tokens, stop_sequences):
    return plain(target, prompt, max_new_tokens, stopping_criteria=[Stop(prompt, stop_sequences)])


def cured(target, draft, prompt, max_new_tokens, stop_sequences):
    criteria = [Stop(prompt, stop_sequences, test=first_stop)]
    output = assisted(target, draft, prompt, max_new_tokens, stopping_criteria=criteria)
    return output[: first_stop(output, stop_sequences)]


def check(subject):
    return losscheck.check_decoder(subject, only="stopping[stops]")


if __name__ == "__main__":
    print(*map(check, (faulty, without_assistant, cured)), sep="\n\n")
