"""Telling a request that was lost by chance from a length that the server always fails."""

from collections.abc import Sequence

from losscheck.errors import SubjectError
from losscheck.report import Finding
from losscheck.serving.subject import ServerUnderTest
from losscheck.serving.workload import Exchange
from losscheck.settings import Settings
from losscheck.subjects.source import Request


def lasting_failure(
    subject: ServerUnderTest, exchanges: Sequence[Exchange], check: str
) -> list[Finding]:
    """An error, if the longest request that was lost fails again.

    A few losses are allowed, since an honest server trips on some outputs. But one request may be
    the only one past a boundary. It goes again alone and with no seed, so each retry draws afresh.
    """
    lost = [e.request for e in exchanges if e.generation.failure and not e.generation.refused]
    if not lost:
        return []
    longest = max(lost, key=lambda each: len(each.prompt_token_ids or ()) + each.max_new_tokens)
    ids, tokens = longest.prompt_token_ids, longest.max_new_tokens
    try:
        subject.server.ask(Request(ids, Settings(), tokens, prompt=longest.prompt))
    except SubjectError as error:
        message = (
            f"A request for {tokens:,} tokens after a prompt of {len(ids or ()):,} gets no answer, "
            f"also alone and with no settings: {error}"
        )
        if subject.server.capabilities.context_length is None:
            message += "\nIf the server's context is smaller than that, give it as --max-context."
        return [Finding(check=check, verdict="error", message=message)]
    return []
