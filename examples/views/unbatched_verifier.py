"""An adapter for a verifier that takes one row at a time.

losscheck check unbatched_verifier.py:verify_row --unbatched
"""

from rejection import verify


def verify_row(draft_tokens, draft_probs, target_probs):
    return verify(draft_tokens.tolist(), draft_probs, target_probs)
