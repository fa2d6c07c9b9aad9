"""How many faults that we did not choose the checks catch: mutants of the reference code.

`mutants` makes them, `oracle/` decides which change the output, `checking` runs losscheck on those
and `rivals` the engines' own tests. Results are kept in `build/mutation/`, so a run resumes.
"""
