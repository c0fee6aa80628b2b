"""The words of an episode: its log lines, and both sides of its wedge."""

from wedgewatch.evidence.ranks import name_ranks
from wedgewatch.evidence.verdict import ProcessVerdict, Verdict
from wedgewatch.watchdog.episodes import FLAPS, Action
from wedgewatch.watchdog.judge import at, duration, listed

MOST_LINES = 4  # for each side
MOST_NAMES = 3


def headline(verdict: Verdict) -> str:
    return f"{verdict.verdict} ({verdict.cause}, {verdict.confidence}): {verdict.summary}"


def job_name(verdict: Verdict, replica: str = "") -> str:
    return f"job {verdict.job[:200]}" + (f" (replica {replica[:200]})" if replica else "")


def warning_note(verdict: Verdict) -> str:
    """What follows the summary of an alarm that is not critical."""
    may_pass = verdict.alarm and verdict.severity == "warning"
    return " It may pass by itself, so this is a warning." if may_pass else ""


def alarm_line(verdict: Verdict, replica: str = "") -> str:
    where = f" Specimen: {verdict.specimen}" if verdict.specimen else ""
    return f"ALARM in {job_name(verdict, replica)}: {headline(verdict)}{warning_note(verdict)}{where}"


def log_line(action: Action, verdict: Verdict) -> str:
    """Empty for a repeat, and for a stop, which tells its own story."""
    job, lasted = job_name(verdict, action.replica), duration(action.lasted)
    if action.is_on_slow_ranks:
        return {
            **dict.fromkeys(("alarm", "change"), f"warning: {job} works, but is held up. {verdict.summary}"),
            "flapping": f"{job} is held up by a slow rank now and then. Repeats of that are not reported.",
            "recovered": f"{job} is no longer held up by a slow rank, after {lasted}.",
            "ended": f"{job} has ended, and this warning still stood: {verdict.summary}",
        }.get(action.event, "")
    if action.event == "alarm":
        return alarm_line(verdict, action.replica)
    if action.event == "change" and action.escalates:
        return f"the ALARM in {job} is now critical: {headline(verdict)}"
    what = "warning" if verdict.severity == "warning" else "wedge"
    return {
        "change": f"{job} is now{' a warning' * (verdict.severity == 'warning')}: {headline(verdict)}",
        "flapping": f"{job} works again, but has had an alarm at least {FLAPS} times in a short while."
        " Repeats of it are not reported, and it is called cleared once it has stayed away.",
        "recovered": f"cleared: {job} has recovered after {lasted}.",
        "ended": f"{job} has ended, {lasted} after its {what} was reported.",
    }.get(action.event, "")


def both_sides(verdict: Verdict) -> list[str]:
    by_id = {process.id: process for process in verdict.processes}
    lines = []
    for role in ("culprit", "waiter"):
        alike: dict[str, list[ProcessVerdict]] = {}
        for process in verdict.processes:
            # A wait that has only just begun is a bystander's to the verdict.
            if role == ("waiter" if process.role == "bystander" and process.waits_on else process.role):
                awaited = [by_id[whom] for whom in process.waits_on if whom in by_id]
                doing = process.activity
                if process.state == "waiting" and doing.startswith("in "):
                    doing = f"waiting {doing}"
                if at(process.site) not in doing:  # on NCCL, the line that enqueued its op may be there
                    gap = ", now" if " at " in doing else "," * ("after " in doing)
                    doing += f"{gap} at {process.place}"
                alike.setdefault(doing + (f", for {_who(awaited)}" if awaited else ""), []).append(process)
        groups = list(alike.items())
        lines += [f"{role} {_who(them)}: {doing}" for doing, them in groups[:MOST_LINES]]
        if rest := [process for _, them in groups[MOST_LINES:] for process in them]:
            lines.append(f"{role} {_who(rest)}: see the specimen")
    return lines


def _who(processes: list[ProcessVerdict]) -> str:
    ranks = [process.rank for process in processes if process.rank is not None]
    names = [f"{process.name} ({process.id})" for process in processes if process.rank is None]
    if len(names) > MOST_NAMES:
        names[MOST_NAMES:] = [f"{len(names) - MOST_NAMES} more"]
    return listed([name_ranks(ranks), *names] if ranks else names)
