"""Which settings a server takes and applies, so that scenarios mix only those."""

from dataclasses import replace
from typing import Any

from losscheck.judges.results import Results
from losscheck.report import worst
from losscheck.serving.judging import judge, restated
from losscheck.serving.settings import SETTINGS, strong
from losscheck.serving.subject import STANDARD, ServerUnderTest
from losscheck.serving.workload import Budget, Exchange, Workload
from losscheck.settings import Settings

# Each leaves no doubt within a few tokens whether it was applied.
_EXTREME: dict[str, dict[str, Any]] = {
    "top_k": {"temperature": 2, "top_k": 1},
    "min_p": {"temperature": 2, "min_p": 0.99},
    "repetition_penalty": {"temperature": 0, "repetition_penalty": 0.1},
    "min_new_tokens": {"temperature": 0, "min_new_tokens": 8},
}
_REQUESTS, _TOKENS = 4, 8
_ALPHA = 1e-3  # of a trial that can only take a setting out of the test, with a warning
COST = Budget(
    len(SETTINGS) + len(_EXTREME) * _REQUESTS * _TOKENS,
    8 * (len(SETTINGS) + len(_EXTREME) * _REQUESTS),
)


def with_its_settings(subject: ServerUnderTest, results: Results) -> ServerUnderTest:
    """Send each setting once. A scenario that needs one which is refused goes untested."""
    subject = replace(subject, settings=subject.server.capabilities.settings)
    load = Workload(replace(subject, source=subject.server), COST, "abilities")
    names = [name for name in SETTINGS if name in subject.settings]
    trials = [load.request(6, 1, **strong(load, [name])) for name in names]
    # One new token is too few for a minimum, and the server is right to say so.
    trials = [replace(r, settings=_within(r.settings)) for r in trials]
    load.send(trials, 1)
    replies = dict(zip(names, (each.generation for each in load.exchanges), strict=True))
    lacking = {name: reply.failure for name, reply in replies.items() if reply.refused}
    if subject.server.engine is None:
        for name in _EXTREME.keys() & set(names) - lacking.keys() - set(STANDARD):
            if _is_ignored(load, name):
                lacking[name] = "it is silently ignored"
                message = f"The server silently ignores {name}, which OpenAI's API does not have."
                if all(finding.scenario != name for finding in results.findings):
                    results.add("support", "warning", message, scenario=name)
    for name in SETTINGS:
        if name in lacking or name not in names:
            why = lacking.get(name, "its engine has no field for it")
            results.untested.append(f"{name}, which the server does not take: {why}")
    return replace(subject, settings=subject.settings - lacking.keys())


def _within(settings: Settings) -> Settings:
    return replace(settings, min_new_tokens=min(settings.min_new_tokens, 1))


def _is_ignored(load: Workload, name: str) -> bool:
    """Whether the replies fail with the setting, and pass without it.

    An engine that we do not know has promised only what OpenAI's API documents.
    """
    values = dict(_EXTREME[name])
    if name == "min_new_tokens":
        values["logit_bias"] = dict.fromkeys(load.subject.model.eos_token_ids, 100.0)
    sent = load.send(load.request(8, _TOKENS, **values) for _ in range(_REQUESTS))
    off = getattr(Settings(), name)
    without = [Exchange(each.request, restated(each.generation, name, off)) for each in sent]

    def verdict(exchanges: list[Exchange]) -> str:
        findings = judge(load.subject, name, exchanges, _ALPHA).findings
        return worst(each.verdict for each in findings if each.check != "logprobs")

    return verdict(sent) == "fail" and verdict(without) != "fail"
