"""torch's flight-recorder dumps.

One file: `reader` knows it, `unpickle` loads it if it is a pickle, and `entries` makes a `Dump` of it.
All files: `ranks` says whose each is, `lineup` lines them up, `waits` finds the op that holds each
rank, and `recordings` decides whether work is stuck and writes the evidence.
"""
