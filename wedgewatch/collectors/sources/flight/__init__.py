"""torch's flight-recorder dumps.

One file: `reader` knows it, `unpickle` loads it if it is a pickle, and `entries` makes a `Dump` of it.
All files: `ranks` says whose each is, `lineup` lines them up, `waits` finds the op that holds each
rank, `timing` and `habits` say whether the job may have been running, and `recordings` writes the evidence.
"""
