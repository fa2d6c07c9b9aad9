"""Planted faults: small named changes to correct code, which the checks must catch."""

from losscheck.faults.catalogue import CATALOGUE, Fault

__all__ = ["CATALOGUE", "Fault"]
