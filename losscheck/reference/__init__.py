"""Correct samplers, verifiers, drafters and the decoding loop."""
