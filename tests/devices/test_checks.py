"""A subject that names `device` gets its inputs there, and is judged as on the CPU."""

import functools
import inspect

import pytest
import torch

from losscheck import reference
from losscheck.checks.kinds import check
from losscheck.faults import loops, samplers, verifiers


def on_device(subject):
    """`subject`, naming `device` and insisting that whatever it is given lives there."""
    parameters = dict(inspect.signature(subject).parameters)
    parameters.pop("device", None)

    def wrapper(device, **arguments):
        assert all(getattr(value, "device", device) == device for value in arguments.values())
        return subject(**arguments)

    asked = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY)
    wrapper.__signature__ = inspect.Signature([*parameters.values(), asked])
    return wrapper


def ranks(logprobs, token_ids):
    return (logprobs > logprobs.gather(1, token_ids[:, None])).sum(1)


@pytest.mark.parametrize(
    ("only", "correct", "faulty"),
    [
        ("all[plain]", reference.verify, verifiers.resample_from_p),
        ("all[ragged batch]", reference.verify, verifiers.padding_reads_neighbour),
        ("all[independence]", reference.verify, verifiers.coin_shared_by_rows),
        ("all[two siblings]", reference.verify_tree_with_replacement, verifiers.p_not_updated),
        ("all[top_p]", reference.sample, samplers.top_p_drops_the_crossing_token),
        ("all[greedy]", reference.decode, loops.one_position_a_step),
        ("all[greedy ragged batch]", reference.decode_batch, loops.padding_counted),
        ("all[same seed]", reference.decode, loops.seed_ignored),
        (None, ranks, lambda logprobs, token_ids: torch.ones_like(token_ids)),
    ],
)
def test_a_check_runs_on_the_device(device, only, correct, faulty):
    run = functools.partial(check, only=only, device=device)
    run(on_device(correct)).assert_passed()
    assert run(on_device(faulty)).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_sampled_on_the_device(device, dtype):
    options = {"only": "all[plain]", "method": "sample", "dtype": dtype, "device": device}
    check(on_device(reference.verify), **options).assert_passed()
