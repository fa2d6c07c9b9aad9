"""Checks on reported logprobs and ranks: against themselves, each other and the model."""

from losscheck.checks.logprobs.likelihood import check_loglikelihood
from losscheck.checks.logprobs.paths import compare_logprobs, probe_logprobs

__all__ = ["check_loglikelihood", "compare_logprobs", "probe_logprobs"]
