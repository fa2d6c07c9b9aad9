"""Planted faults: small named changes to correct code, which the checks must catch."""
