"""Tests and bounds over arrays. Knows nothing of models or subjects."""
