"""What a subject produced, and its file format."""

from losscheck.transcript.generation import Generation

__all__ = ["Generation"]
