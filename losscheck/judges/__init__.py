"""Generations in, findings out: the judgements that every command shares."""
