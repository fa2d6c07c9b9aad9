"""Judging greedy outputs of a real model: where two of them part, and why."""
