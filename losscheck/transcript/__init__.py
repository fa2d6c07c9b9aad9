"""What a subject produced, and its file format."""

from losscheck.transcript.file import read_transcript, write_transcript
from losscheck.transcript.generation import FORMAT_VERSION, Generation

__all__ = ["FORMAT_VERSION", "Generation", "read_transcript", "write_transcript"]
