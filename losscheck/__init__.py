"""Tells whether an LLM decoder produces what the target model would have.

Names load on first use, so that importing the package does not import torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "check_decoder": "checks.decoder",
    "check_verifier": "checks.verifier",
    "check_tree_verifier": "checks.verifier",
    "check_sampler": "checks.sampler",
    "check_server": "checks.server",
    "check_ranks": "checks.ranks",
    "check_loglikelihood": "checks.likelihood",
    "check_rollouts": "auditing.rollouts",
    "audit": "auditing",
    "diagnose": "diagnosis.command",
    "write_probe": "probes",
    "exact_distribution": "exact",
    "NotEnumerable": "exact",
    "parametrize_with_checks": "plugin.parametrize",
    "Finding": "report",
    "Report": "report",
    "Request": "subjects.source",
    "Generation": "transcript",
    "Settings": "settings",
    "UsageError": "errors",
}
_MODULES = ("faults", "reference", "strategies")

__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES, "__version__"])
