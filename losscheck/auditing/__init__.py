"""Auditing one source: a server, a file of saved output, or a decoder that runs here."""

from losscheck.auditing.run import audit

__all__ = ["audit"]
