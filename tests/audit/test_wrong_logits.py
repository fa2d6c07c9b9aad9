"""Another model's tokens look like those of a hot sampler, and must not be blamed on one."""

import pytest
import torch

from losscheck import audit
from losscheck.faults import rollouts, transcripts
from losscheck.judges.wrong_logits import CAUSE
from losscheck.models.loading import ModelCopies
from losscheck.settings import Settings
from losscheck.transcript import write_transcript
from tests.judges.toys import PLAIN, model, sampled


def with_logprobs(lines, engine):
    values = rollouts.forward_of(engine, lines).logprobs(temperature=1).tolist()
    return [
        line.model_copy(update={"logprobs": row}) for line, row in zip(lines, values, strict=True)
    ]


@pytest.mark.parametrize(
    ("engine", "distribution", "cause"),
    [
        ({"noise": 1.0}, transcripts.honest, CAUSE),
        ({}, transcripts.changed(temperature=1.5), "the temperature is higher than stated"),
    ],
    ids=["other weights", "a hot sampler"],
)
def test_the_cause_of_wrong_tokens(tmp_path, engine, distribution, cause):
    engine = model(torch.float32, **engine)
    drawn = sampled(PLAIN, distribution, lines=40, engine=engine)
    greedy = sampled(Settings(temperature=0), distribution, lines=8, engine=engine)
    write_transcript(path := tmp_path / "saved.jsonl", [*with_logprobs(drawn, engine), *greedy])
    report = audit(path, model=ModelCopies.of(model()), dtype="float32")
    failed = {each.label: each.cause for each in report.findings if each.verdict == "fail"}
    assert "greedy" in failed and cause in failed["distribution"]
