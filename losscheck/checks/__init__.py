"""Scenarios, named alternatives and the checks."""
