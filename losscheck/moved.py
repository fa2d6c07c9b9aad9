"""Keeps released modules importable under the paths and names that they were released with."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each released module, where its names are now: "name" or "released name=name".
MOVED: dict[str, dict[str, str]] = {
    "checks.audit": {"auditing": "audit"},
    "checks.audit.plan": {"auditing.plan": "Prompt Plan=AuditPlan make_plan"},
    "checks.audit.run": {"auditing.run": "audit judge_whole_outputs report_of"},
    "checks.diagnosis": {},
    "checks.diagnosis.compare": {"judges.greedy.compare": "compare"},
    "checks.diagnosis.plan": {
        "diagnosis.plan": "DEFAULT_MODEL DEFAULT_DRAFT DEFAULT_BUDGET Plan=DiagnoseOptions "
        "fresh_requests repeated_requests with_prompts"
    },
    "checks.diagnosis.referee": {"judges.greedy.scorer": "Assessed Referee=GreedyScorer"},
    "checks.diagnosis.run": {"diagnosis.run": "diagnose"},
    "checks.evidence": {},
    "checks.evidence.alternatives": {
        "judges.sampled.alternatives": "ALTERNATIVES Alternative Weights"
    },
    "checks.evidence.laws": {
        "judges.sampled.distributions": "FLOAT32_MARGIN MOST_NATS Allowance filters "
        "Laws=TargetDistributions"
    },
    "checks.evidence.prior": {"judges.sampled.prior": "PRIOR STAKE_PRIOR=FRACTION_PRIOR"},
    "checks.harness.law": {
        "checks.harness.distribution": "NEGLIGIBLE Rows SequenceLaw=SequenceDistribution "
        "next_token_law=next_token_distribution"
    },
    "checks.judge": {"judges.judge": "PARTIAL_VERSION merge merged_notes", "released": "Judge"},
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, released = name.partition(".")
        if package != __package__ or released not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(m.startswith(f"{released}.") for m in MOVED))

    def exec_module(self, module: ModuleType) -> None:
        for home, names in MOVED[module.__name__.partition(".")[2]].items():
            current = import_module(f"{__package__}.{home}")
            for entry in names.split():
                released, _, name = entry.partition("=")
                setattr(module, released, getattr(current, name or released))


def install() -> None:
    sys.meta_path.append(_Finder())
