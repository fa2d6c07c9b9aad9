"""The exact distribution of a function's outcome, by enumeration of its random choices.

`search` walks the tree of choices and `runner` replays the function along each path. Random values
are followed one element at a time (`cells`, `noise`, `lazy`, `races`) through torch (`torch_*`,
`memory`) and through Python and numpy (`proxies`, `hooks`). `streams` checks their independence.
"""

from losscheck.exact.confirm import exact_distribution
from losscheck.exact.extremes import Forced, forced
from losscheck.exact.path import NotEnumerable
from losscheck.exact.search import Enumeration, enumerate_distribution

enumerate_law = enumerate_distribution  # its released name

__all__ = [
    "Enumeration",
    "Forced",
    "NotEnumerable",
    "enumerate_distribution",
    "enumerate_law",
    "exact_distribution",
    "forced",
]
