"""Each planted fault of a verifier, a loop or a sampler, and where it must be caught."""

from collections.abc import Mapping

from losscheck.faults.catalogue import batches, loops, samplers, targets, verifiers
from losscheck.faults.catalogue.fault import Fault

CATALOGUE: Mapping[str, Fault] = (
    verifiers.FAULTS | loops.FAULTS | targets.FAULTS | samplers.FAULTS | batches.FAULTS
)

__all__ = ["CATALOGUE", "Fault"]
