"""Planted faults of a whole engine: each overrides one step of `reference.engine`."""

from losscheck.faults.servers.catalogue import SERVER_FAULTS, ServerFault

__all__ = ["SERVER_FAULTS", "ServerFault"]
