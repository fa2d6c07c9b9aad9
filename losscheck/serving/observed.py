"""What a server showed of itself during a scenario: drafts, cache hits and preemptions."""

from collections.abc import Mapping

from losscheck.engines import Advice
from losscheck.judges.results import Results
from losscheck.subjects.server import Server
from losscheck.subjects.source import Counts

_EVENTS = {
    "cached": ("a hit in the prefix cache", "The prefix cache served {:,} prompt tokens", "cache"),
    "preempted": ("preemption", "The server preempted a request {:,} times", "preemption"),
}


def note_speculation(ran: bool | None, results: Results, scenario: str = "speculation") -> None:
    if ran is False:
        message = (
            "The subject claims to speculate, but drafted no token for the requests that were "
            "judged, so only its plain path was tested. Check how it was started, and whether "
            "these settings or a request for logprobs turn speculation off. An n-gram drafter "
            "needs repetitive prompts."
        )
        results.add("distribution", "inconclusive", message, scenario=scenario)
    elif ran:
        results.notes.append("Speculation ran: the subject counted draft tokens.")
    else:
        results.notes.append("Nothing shows that the subject speculated, and it did not claim to.")


def note_event(server: Server, event: str, counts: Counts, scenario: str, results: Results) -> None:
    """Whether what the scenario is meant to provoke was seen to happen."""
    what, happened, kind = _EVENTS[event]
    flag = getattr(server.engine.advice if server.engine else Advice(), kind)
    if count := getattr(counts, event):
        results.notes.append(f"{happened.format(count)} in [{scenario}].")
        return
    why = "the server does not show whether it happened" if count is None else "it did not happen"
    advice = f"; start the server with {flag}" if flag else ""
    results.untested.append(f"{what} in [{scenario}]: {why}{advice}")


def note_drafts(server: Server, by_scenario: Mapping[str, Counts], results: Results) -> None:
    """How often drafts were accepted, and which scenarios met none."""
    drafted = sum(counts.drafted or 0 for counts in by_scenario.values())
    if not drafted:
        if server.engine and (flag := server.engine.advice.speculation):
            results.untested.append(f"speculation: no draft was seen; start the server with {flag}")
        return
    accepted = sum(counts.accepted or 0 for counts in by_scenario.values())
    rate = f", and accepted {accepted / drafted:.0%} of them" if accepted else ""
    results.notes.append(f"In these scenarios the server drafted {drafted:,} tokens{rate}.")
    if without := [f"[{name}]" for name, counts in by_scenario.items() if not counts.drafted]:
        results.untested.append(f"speculation in {', '.join(without)}: the server drafted nothing")
