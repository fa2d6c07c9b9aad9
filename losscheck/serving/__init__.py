"""Traffic that finds faults in caches, schedulers and long contexts, for `check` and `audit`."""
