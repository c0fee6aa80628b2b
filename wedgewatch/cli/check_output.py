"""A check's outcome as a monitoring plugin's line, and as JSON."""

import json

import msgspec

from wedgewatch.evidence.text import printable
from wedgewatch.watchdog.monitor.results import JobReport, Outcome, State

EXIT_CODES: dict[State, int] = {"ok": 0, "warning": 1, "critical": 2, "unknown": 3}
MOST_JOBS = 3
MOST_PROBLEMS = 2
LONGEST_NAME, LONGEST_SUMMARY = 80, 500


def status_line(outcome: Outcome, text: str, seconds: float) -> str:
    states = [job.state for job in outcome.jobs]
    stalls = [job.verdict.stalled_for or 0.0 for job in outcome.jobs if job.verdict and not job.ended]
    figures = [
        f"jobs={len(states)};;;0",
        f"critical={states.count('critical')};;0;0",
        f"warning={states.count('warning')};0;;0",
        f"without_hooks={sum(not job.hooks for job in outcome.jobs)};;;0",
        f"stalled={max(stalls, default=0.0):.1f}s;;;0",
        f"time={seconds:.3f}s;;;0",
    ]
    # What follows a bar is read as performance data.
    text = printable(text).replace("|", r"\x7c")
    return f"WEDGEWATCH {outcome.state.upper()} - {text} | {' '.join(figures)}"


def describe(outcome: Outcome) -> str:
    unwell = [job for job in outcome.jobs if job.state != "ok"]
    parts = [_job(job) for job in unwell[:MOST_JOBS]]
    if len(unwell) > MOST_JOBS:
        parts.append(f"{len(unwell) - MOST_JOBS} more jobs are not well.")
    parts += [f"Not seen: {_cut(line, LONGEST_SUMMARY)}." for line in outcome.problems[:MOST_PROBLEMS]]
    if len(outcome.problems) > MOST_PROBLEMS:
        parts.append(f"{len(outcome.problems) - MOST_PROBLEMS} more problems are in --json.")
    well = [job for job in outcome.jobs if job.state == "ok"]
    if len(well) == 1 and not unwell:
        parts.append(_job(well[0]))
    elif well:
        blind = sum(not job.hooks for job in well)
        less = f"; {blind} without hooks, of which less is known" if blind else ""
        jobs = f"{len(well)} {'other ' if unwell else ''}{'job shows' if len(well) == 1 else 'jobs show'}"
        parts.append(f"{jobs} no wedge{less}.")
    return " ".join(parts)


def name_of(job: JobReport) -> str:
    about = ", ".join(filter(None, [job.user, "" if job.hooks else "no hooks, so less is known"]))
    return f"job {_cut(job.name, LONGEST_NAME)}" + (f" ({about})" if about else "")


def _job(job: JobReport) -> str:
    verdict = job.verdict
    kind = ""
    if verdict and job.summary == verdict.summary:
        kind = (
            f"{verdict.verdict} ({verdict.cause}, {verdict.confidence})"
            if verdict.wedged
            else verdict.verdict
        )
    parts = [": ".join(filter(None, [name_of(job), kind, _cut(job.summary, LONGEST_SUMMARY)]))]
    if verdict and job.state == "warning":
        parts += [f"Warning: {_cut(line, LONGEST_SUMMARY)}" for line in verdict.warnings[:1]]
    if job.would_stop:
        parts.append("It has been stopped." if job.stopped else "A stop is due.")
    if job.specimen:
        parts.append(f"(Specimen: {_cut(job.specimen, LONGEST_SUMMARY)})")
    return " ".join(parts)


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def as_json(outcome: Outcome, text: str, code: int, seconds: float) -> str:
    jobs = [
        {
            "name": job.name,
            "user": job.user or None,
            "hooks": job.hooks,
            "status": job.state,
            "summary": job.summary,
            "specimen": job.specimen,
            "would_stop": job.would_stop,
            "stopped": job.stopped,
            "notes": job.notes,
            "verdict": job.verdict,
        }
        for job in outcome.jobs
    ]
    content = {
        "schema": 1,
        "status": outcome.state,
        "exit_code": code,
        "summary": text,
        "seconds": round(seconds, 3),
        "jobs": jobs,
        "problems": outcome.problems,
    }
    # Escaped, so that it is the same in any locale and a terminal acts on none of it.
    return json.dumps(msgspec.to_builtins(content), indent=2)
