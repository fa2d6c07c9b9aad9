"""Hypothesis strategies for distributions and settings."""
