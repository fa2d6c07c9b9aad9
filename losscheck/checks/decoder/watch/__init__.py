"""Watching the toy target: which rounds a subject went through, and where it went wrong."""
