"""What the aligned histories say, whatever the verdict is."""

from dataclasses import dataclass, field

from wedgewatch.analyzers.compare import alignment
from wedgewatch.analyzers.compare.alignment import Split
from wedgewatch.analyzers.compare.shift import find_shift
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.report.phrases import count, sentence, who

MOST_LINES = 4


@dataclass
class Comparison:
    first: Split | None = None
    differences: list[str] = field(default_factory=list)
    identical: str = ""  # says so, if they are


def compare(job: Job) -> Comparison:
    result = Comparison()
    views = [view for view in job.groups if len(view.parts) > 1]
    splits = []
    for view in views:
        split, older = alignment.first_split(view), alignment.digest_split(view)
        shift = find_shift(view, min(view.unlike)) if view.unlike else None
        if shift:
            result.differences.append(sentence(shift.describe()))
        if older and not (split and split.seq <= older[0]):
            seq, sides = older
            result.differences.append(
                f"The digests of {view.title} differ at #{seq}, so {' and '.join(map(who, sides[:3]))} ran"
                " different ops before the history begins."
            )
        if split:
            splits.append(split)
    splits.sort(key=lambda split: -max(process.age(op.posted) for process, op in split.sides[0].items()))
    result.first = splits[0] if splits else None
    result.differences += [
        f"The ranks first differ at #{split.seq} on {split.view.title}: {split.describe()}."
        for split in splits
    ]
    del result.differences[MOST_LINES:]
    compared = sum(view.entered_by_all for view in views)
    if compared and not result.differences:
        level = all(len({view.entered(process) for process in view.parts}) == 1 for view in views)
        extent = "are identical" if level else "agree as far as each has got"
        result.identical = (
            f"Disagreement between ranks: their histories {extent} ({count(compared, 'collective')}"
            f" on {count(len(views), 'group')})."
        )
    return result
