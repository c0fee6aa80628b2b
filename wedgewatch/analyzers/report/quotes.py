"""What the logs say, in the report's words."""

import re

from wedgewatch.analyzers.grouping import grouped
from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe import logs
from wedgewatch.analyzers.report.phrases import at, listed, sentence, who
from wedgewatch.analyzers.stacks.errors import is_own_fault
from wedgewatch.analyzers.stacks.own_line import site_of
from wedgewatch.evidence.logs import FLUSHED, Logged, LoggedOp

MOST_QUOTES = 3  # of each kind
LONGEST_ERROR = 160  # characters
START_UP_OPS = 5  # a group's first few
NATIVE_STACKS = "When it next hangs, take `py-spy dump --native` of each rank: it shows the call that blocks."
_IMPORT_NOISE = re.compile(r"ModuleNotFoundError|ImportError")


def lines(job: Job) -> list[str]:
    """For the evidence of any verdict."""
    found = [*exceptions(job), *lost_links(job), stuck_watchdogs(job), *_reports_on_peers(job)]
    found += [expert_waits(job), open_build(job)]
    if first := logs.timed_out_first(job):
        found.append(
            f"The timeout of {who(first)} set off the dump; a rank that times out is one that waits."
        )
    found += [sentence(f"a log line says that {entry.text}") for entry, _ in job.logged("timeout")[:1]]
    return list(filter(None, found))


def own_faults(job: Job) -> list[tuple[Logged, ProcessView | None]]:
    """The exceptions that may be causes. Libraries log many failed imports that they get over."""
    return [
        (entry, process)
        for entry, process in job.logged("exception")
        if is_own_fault(entry.text, entry.stack)
        and not (_IMPORT_NOISE.match(entry.text) and entry.stack and not _left_the_program(entry))
    ]


def _left_the_program(entry: Logged) -> bool:
    outermost = entry.stack.frames[-1] if entry.stack and entry.stack.frames else None
    return bool(entry.thread) or (outermost is not None and outermost.function in ("<module>", "_bootstrap"))


def raising(entry: Logged) -> str:
    thread = f" in thread {entry.thread}" if entry.thread else ""
    return f"raised {entry.text[:LONGEST_ERROR].rstrip('. ')}{at(site_of(entry.stack))}{thread}"


def exceptions(job: Job) -> list[str]:
    """The latest first. Ranks that raised one type at one line share a sentence."""
    latest = reversed(own_faults(job))
    alike = grouped(((e.text.partition(":")[0], site_of(e.stack)), (e, process)) for e, process in latest)
    shown = list(alike.values())[:MOST_QUOTES]
    return [sentence(f"{_subject(same)} {raising(same[0][0])}") for same in shown]


def lost_links(job: Job) -> list[str]:
    errors = job.logged("transport")
    by_link = grouped((pair[0].link, pair) for pair in [pair for pair in errors if pair[0].link] or errors)
    found = []
    for link, same in list(by_link.items())[:MOST_QUOTES]:
        peers = list(dict.fromkeys(entry.peer for entry, _ in same if entry.peer))
        peers[MOST_QUOTES:] = [f"{len(peers) - MOST_QUOTES} more"] * (len(peers) > MOST_QUOTES)
        to, over = f" to {listed(peers)}" * bool(peers), f" over {link}" * bool(link)
        error = min((entry.text for entry, _ in same), key=lambda text: text.endswith(FLUSHED))
        found.append(sentence(f"{_subject(same)} had a failed network connection{to}{over}: {error}"))
    return found


def stuck_watchdogs(job: Job) -> str:
    if not (stuck := job.logged("watchdog_stuck")):
        return ""
    lasted = next((f" for {entry.text}" for entry, _ in stuck if entry.text), "")
    why = "a thread holds the GIL" if job.logged("gil_held") else "a CUDA call or the GIL blocks it"
    return f"NCCL's watchdog thread on {_subject(stuck)} had no heartbeat{lasted}: {why}."


def expert_waits(job: Job) -> str:
    if not (said := [entry for entry, _ in job.logged("expert_wait")]):
        return ""
    waiting = sorted({entry.rank for entry in said if entry.rank is not None})
    absent = sorted({int(entry.text) for entry in said if entry.text.isdecimal()} - {*waiting})
    if not absent:
        return "DeepEP's barrier timed out, waiting for another GPU of its host."
    late, early = (
        f"local rank{'s' * (len(them) > 1)} {listed(list(map(str, them)))}" for them in (absent, waiting)
    )
    return (
        f"DeepEP's barrier timed out on one host: {late} of the group never reached it, and {early} waited."
    )


def open_build(job: Job) -> str:
    builds = job.logged("building")
    return f"A build of {builds[0][0].text} had begun, and no line shows its end." if builds else ""


def kind_of(op: LoggedOp) -> str:
    """What an op probably is to the program. torch's barrier is an all_reduce of one element."""
    if op.name == "all_reduce" and op.numel == 1:
        return "a start-up barrier" if op.seq <= START_UP_OPS else "a barrier"
    return "a part of start-up" if 0 < op.seq <= START_UP_OPS else ""


def _reports_on_peers(job: Job) -> list[str]:
    for op in job.evidence.logged_ops:
        if late := sorted({peer.local for peer in op.peers if peer.finished and peer.seq < op.seq}):
            ranks = listed(list(map(str, late[:8])))
            return [f"torch's desync report says that rank {ranks} of the group never joined op #{op.seq}."]
    return []


def _subject(said: list[tuple[Logged, ProcessView | None]]) -> str:
    if processes := [process for _, process in said if process]:
        return who(processes)
    hosts = list(dict.fromkeys(entry.host for entry, _ in said if entry.host))
    many = "processes" if len(hosts) > 1 else "a process"
    return f"{many} on {listed(hosts[:MOST_QUOTES])}" if hosts else many
