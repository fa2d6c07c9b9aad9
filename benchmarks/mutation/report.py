"""reports/mutation.md."""

import statistics
from collections import Counter
from collections.abc import Sequence

from scipy import stats

from benchmarks.common import table, write_report
from benchmarks.mutation.results import Record, Results
from benchmarks.mutation.rivals import TESTERS

METHOD = """\
cosmic-ray's operators make the mutants, in the reference sampler, verifiers and batched decoder,
and in the reference engine, which has continuous batching, a prefix cache and a draft. A hash puts
each site in one of two samples. The checks were extended for survivors of the first, which
`--first` lists. This is the second. Mutants are drawn in a fixed random order, with every site as
likely as another, until each part has its number. The verifiers' first 60 also led to new
scenarios, so their next 60 stand here; those may share a site with the first.

An oracle runs each mutant beside the original, on inputs of its own and the same random stream. It
compares outputs, and for sampled ones their frequencies by McNemar's test. It shares no code with
the checks. A mutant counts only if it changes the output there without crashing or hanging. The
oracle sees no bias much below 0.001, and no input that it does not try.

losscheck runs at its defaults, up to its first fail. Scenarios that caught similar mutants go
first, each with its usual seed, size and share of alpha. A mutant is caught if the verdict is fail,
or if losscheck's inputs make it raise or return something malformed, which is an error."""

RIVALS = """\
These are the engines' published tests as `benchmarks/baselines.py` restates them, with their own
sizes and thresholds. Each is run on the kinds of subject that it fits. A crash is a catch."""


# These got through, and led to new checks. They are caught now, but still count as missed.
LEARNED_FROM = {
    "reference/trees.py:proposal:5f2d60b8 ReplaceComparisonOperator_Eq_GtE 0",
    "reference/engine/requests.py:spelling:a7e05f6d ReplaceComparisonOperator_Lt_GtE 0",
    "reference/engine/requests.py:spelling:d4945972 ReplaceComparisonOperator_Lt_Eq 0",
}


def caught(record: Record) -> bool:
    if record["name"] in LEARNED_FROM:
        return False
    return record["check"]["outcome"] in ("fail", "error", "crash")


def _rivals_of(record: Record) -> dict[str, bool]:
    """One that hangs or crashes its process fails every test."""
    return record["rivals"].get("failed_by", dict.fromkeys(TESTERS[:1], True))


def _share(hits: int, total: int) -> str:
    return f"{hits} of {total} ({hits / total:.0%})" if total else ""


def _of_losscheck(name: str, screened: Sequence[Record], wrong: Sequence[Record]) -> list[object]:
    oracle = Counter(each["oracle"]["outcome"] for each in screened)
    hits = [each["check"] for each in wrong if caught(each)]
    return [
        name,
        len(screened),
        oracle["crash"] + oracle["hang"],
        oracle["same"] + oracle["reshuffled"],
        _share(len(hits), len(wrong)),
        sum(each["outcome"] != "fail" for each in hits),
        f"{statistics.median(each['seconds'] for each in hits):.1f} s",
    ]


def _of_rivals(name: str, records: Sequence[Record]) -> list[str]:
    found = [_rivals_of(each) for each in records]
    votes = [[each[tester] for each in found if tester in each] for tester in TESTERS]
    votes.append([any(each.values()) for each in found])
    return [name, *(_share(sum(each), len(each)) for each in votes)]


def misses(parts: Sequence[Results]) -> str:
    rows = [
        [
            "`{}`, `{}`".format(*record["name"].split(":")),
            "`{}` to `{}`".format(*record["change"]),
            record["oracle"]["case"],
            "pass at first; caught now"
            if record["name"] in LEARNED_FROM
            else record["check"]["outcome"],
        ]
        for results in parts
        for record in results.wrong()
        if not caught(record)
    ]
    return table(["Where", "Change", "The oracle's input", "Verdict"], rows)


def write(parts: Sequence[Results]) -> None:
    screened = [record for each in parts for record in each.screened()]
    wrong = [record for each in parts for record in each.wrong()]
    controls = [record for each in parts for record in each.controls()]
    hits = sum(map(caught, wrong))
    interval = stats.binomtest(hits, len(wrong)).proportion_ci()
    passed = sum(each["check"]["outcome"] == "pass" for each in controls)
    write_report(
        "mutation",
        "Power on mutants",
        f"**losscheck catches {hits} of {len(wrong)} mutants that change the output: "
        f"{hits / len(wrong):.1%}.** The 95% interval is {interval.low:.1%} to "
        f"{interval.high:.1%}, and the target is 98%. It passes {passed} of the {len(controls)} "
        "unmutated subjects.",
        METHOD,
        table(
            ["Part", "Drawn", "Crash or hang", "Same output", "Caught", "As errors", "Median CPU"],
            [
                *(_of_losscheck(each.part, each.screened(), each.wrong()) for each in parts),
                _of_losscheck("all", screened, wrong),
            ],
        ),
        "## The engines' own tests",
        RIVALS,
        table(
            ["Mutants of", *TESTERS, "Any of them"],
            [
                *(_of_rivals(each.part, each.wrong()) for each in parts),
                _of_rivals("all", wrong),
                _of_rivals("none (false fails)", controls),
            ],
        ),
        "## Not caught",
        "A mutant that is caught now led to a new check, so it still counts as missed.",
        misses(parts),
    )
