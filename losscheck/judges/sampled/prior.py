"""Each bet's share of the mixture.

Any sharing is valid, and sets only the power: a bet that starts with a share w needs ln(1 / w)
more nats, beside the 14 that proof takes at the default alpha.
"""

from collections import Counter

import numpy as np

from losscheck.judges.sampled.alternatives import ALTERNATIVES
from losscheck.stats.betting import FRACTIONS

# The families that engines ship most often, against 1 for any other. Beside equal shares, a weight
# of 3 saves 0.6 nats, and the others lose 0.5: under 3% of the tokens that they need.
_FAMILIES = {"temperature": 3, "truncation": 3, "residual": 2, "leak": 3}
_COMMON = 4  # against 1 for the rest of its family

# A wrong setting or formula strikes every token, so half of its share goes on a fraction of 1.
_ON_EVERY_TOKEN = ("temperature", "truncation", "residual")


def _prior() -> np.ndarray:
    totals: Counter[str] = Counter()
    for each in ALTERNATIVES:
        totals[each.family] += _COMMON if each.common else 1
    even = np.full(len(FRACTIONS), 1 / len(FRACTIONS))
    shares = np.array(
        [
            ((even + (FRACTIONS == 1)) / 2 if each.family in _ON_EVERY_TOKEN else even)
            * _FAMILIES.get(each.family, 1)
            * (_COMMON if each.common else 1)
            / totals[each.family]
            for each in ALTERNATIVES
        ]
    )
    return shares / shares.sum()


_JOINT = _prior()

PRIOR = _JOINT.sum(-1)
"""`[J]`: each alternative's share."""

FRACTION_PRIOR = _JOINT / PRIOR[:, None]
"""`[J, FRACTIONS]`: how each alternative's share is split among its fractions of tokens."""
