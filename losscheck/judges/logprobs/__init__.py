"""Judging reported logprobs and ranks: against themselves, each other and the model."""
