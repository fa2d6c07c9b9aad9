"""The former home of `Precision`."""

from losscheck.judges.rounding import Precision

__all__ = ["Precision"]
