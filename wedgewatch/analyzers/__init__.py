"""The judge: evidence in, verdict out, with no I/O and no clock.

    job/      indexes the evidence: processes, groups, one timeline, the progress clock, what records show
    observe/  turns each kind of evidence into observations of actors; `stacks/` reads frames for it
    waits/    works out who waits for whom
    rules/    the first rule that fits gives a finding; `compare/` lines up the ranks' histories for them
    report/   gives the finding its confidence, and puts it into words

`analyze.py` runs these steps in that order.
"""
