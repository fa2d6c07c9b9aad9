"""Tiny checkpoints that real engines can serve, and whose distribution is known exactly."""

from losscheck.probes.folder import Probe, open_probe, write_probe

__all__ = ["Probe", "open_probe", "write_probe"]
