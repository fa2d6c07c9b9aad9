"""`diagnose`: running two sides, to find where their greedy outputs part and why."""
