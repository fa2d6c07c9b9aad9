"""The pytest plugin. Loading it imports no torch."""
