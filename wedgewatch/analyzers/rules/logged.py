"""What logs say outright, where the waits alone name nobody, or don't say why."""

from wedgewatch.analyzers.job.job import Job
from wedgewatch.analyzers.job.process import ProcessView
from wedgewatch.analyzers.observe.observation import Basis
from wedgewatch.analyzers.report import quotes
from wedgewatch.analyzers.report.phrases import at, sentence, verb, who, who_is
from wedgewatch.analyzers.rules.finding import Finding
from wedgewatch.analyzers.stacks import frames
from wedgewatch.analyzers.stacks.own_line import site_of
from wedgewatch.analyzers.waits.waits import Waits
from wedgewatch.evidence import causes


def refine(finding: Finding, waits: Waits, stalled: bool) -> Finding:
    """Returns a better finding, or the same one. A timeline overrules the logs, whose lines may be old."""
    if waits.job.shows.timeline or finding.cause.kind in ("healthy", "idle", "dead_rank"):
        return finding
    for rule in (_raised, _watchdog_stuck, _lost_link, _no_answer, _behind_a_build_lock, _more_members):
        if better := rule(finding, waits, stalled):
            better.alarm = "progress_clock" if stalled and better.cause.kind != "inconclusive" else None
            return better
    return finding


def _names_nobody(finding: Finding) -> bool:
    return not finding.culprits or (finding.cause is causes.MISMATCH and finding.difference is None)


def _raised(finding: Finding, waits: Waits, stalled: bool) -> Finding | None:
    """Some ranks raised an exception of their own, and then the job waited or its launcher ended it."""
    job = waits.job
    faults = {p: entry for entry, p in quotes.own_faults(job) if p and p in job.ranks}
    if finding.cause is causes.ABSENT:
        them = [process for process in finding.culprits if process in faults]
    elif _names_nobody(finding):
        # One that came to the op all the same, and timed out in it, had got over its exception.
        them = [p for p in faults if not any(blocked.seen.timed_out for blocked in waits.of[p])]
    else:
        them = []
    failed_first = [process for _, process in job.logged("exit") if process and process in them]
    if failed_first:
        them, cause, then = failed_first, causes.DIED_OF_EXCEPTION, "its launcher saw it fail first"
    elif them and (stalled or job.logged("delay") or job.logged("starting")) and not _is_everyone(job, them):
        cause, then = causes.EXCEPTION, _what_followed(waits, them)
    else:
        return None
    summary = sentence(f"{who(them)} {quotes.raising(faults[them[0]])}; {then}")
    sites = {process: site_of(faults[process].stack) for process in them}
    unconfirmed = not failed_first and finding.cause is not causes.ABSENT and not stalled
    states = dict.fromkeys(them, "exception")
    return Finding(
        cause, summary, them, basis=Basis.LOG_LINE, unconfirmed=unconfirmed, states=states, sites=sites
    )


def _is_everyone(job: Job, them: list[ProcessView]) -> bool:
    return len(them) > 1 and len(them) >= len(job.ranks) + len(job.unseen)


def _what_followed(waits: Waits, them: list[ProcessView]) -> str:
    timed_out = [blocked.process for blocked in waits.timed_out() if blocked.process not in them]
    if timed_out:
        return f"{who(timed_out)} then timed out"
    return "the job then stalled" if waits.job.evidence.known_stalled else "the engine then began to wait"


def _watchdog_stuck(finding: Finding, waits: Waits, stalled: bool) -> Finding | None:
    """Explains an absent rank by its stuck NCCL watchdog, which is the thread that would log a timeout."""
    stuck = {process for _, process in waits.job.logged("watchdog_stuck")}
    them = finding.culprits
    if finding.cause is not causes.ABSENT or not stuck.issuperset(them):
        return None
    gil = {process for _, process in waits.job.logged("gil_held")}.issuperset(them)
    where = "holding the GIL" if gil else "stuck in a CUDA call or holding the GIL"
    summary = f"{who_is(them)} {where}: torch saw no heartbeat of NCCL's watchdog"
    return Finding(
        causes.GIL if gil else causes.STUCK,
        sentence(f"{summary}; {_what_followed(waits, them)}"),
        them,
        basis=Basis.LOG_LINE,
        unconfirmed=not gil,
        next_steps=[quotes.NATIVE_STACKS],
    )


def _lost_link(finding: Finding, waits: Waits, stalled: bool) -> Finding | None:
    """Blames the network, if the only suspects are ranks that have logged a failed connection."""
    errors = waits.job.logged("transport")
    reporters = {process for _, process in errors}
    if not (errors and _names_nobody(finding) and reporters.issuperset(finding.culprits)):
        return None
    cause = causes.TRANSPORT if finding.cause.kind == "deadlock" else causes.LOST_LINK
    better = Finding(cause, quotes.lost_links(waits.job)[0], basis=Basis.LOG_LINE, unconfirmed=True)
    better.evidence += [finding.summary] * bool(waits.job.evidence.logged_ops)
    if any("local protection" in entry.text for entry, _ in errors):
        better.next_steps = [
            "The adapter could not reach memory on its own host: check GPUDirect (nvidia-peermem, PCIe ACS)."
        ]
    elif peer := next((entry.peer for entry, _ in errors if entry.peer), None):
        better.next_steps = [
            f"Read the log of the host at {peer}. If a rank ended there first, that is the cause;"
            " if none did, check the network between the two (`ibstat`, `dmesg`, NCCL_SOCKET_IFNAME)."
        ]
    return better


def _more_members(finding: Finding, waits: Waits, stalled: bool) -> Finding | None:
    """All ranks that are known timed out in one op, but the group may have more, which logged nothing."""
    job, ops = waits.job, waits.job.evidence.logged_ops
    if finding.cause is not causes.BELOW_PYTHON or not ops:
        return None
    if job.size_is_stated or any(process.info.dumps for process in job.ranks):
        return None
    them = [blocked.process for blocked in waits.timed_out()]
    finding.unconfirmed = True
    finding.next_steps = [
        f"If the group has members besides {who(them)}, add their logs: look for one with no timeout.",
        *finding.cause.advice_given(has_core_dump=False),
    ]
    return finding


def _no_answer(finding: Finding, waits: Waits, stalled: bool) -> Finding | None:
    """All ranks that gave their stacks wait, and a few gave none."""
    job = waits.job
    mute = {process: entry for entry, process in job.logged("no_answer") if process}
    others = [process for process in job.ranks if process not in mute]
    waiting = [process for process in others if waits.host(process).state == "waiting"]
    if not (mute and _names_nobody(finding) and len(others) == len(waiting) >= len(mute)):
        return None
    them = list(mute)
    summary = (
        f"{who(them)} gave torch's debug server no answer ({mute[them[0]].text}), as when a process is"
        " stopped, gone or holding the GIL;"
        f" {who(waiting)} {verb(waiting, 'waits', 'wait')} in communication"
    )
    return Finding(causes.ABSENT, sentence(summary), them, basis=Basis.SILENCE)


def _behind_a_build_lock(finding: Finding, waits: Waits, stalled: bool) -> Finding | None:
    """Ranks wait for a compiler's lock. The fault lies with the one that compiles, or with the lock."""
    job = waits.job
    stacks = {process: stack for process in job.ranks if (stack := process.series.stack)}
    waiting = [process for process, stack in stacks.items() if frames.waits_for_build_lock(stack)]
    builders = [
        p for p, stack in stacks.items() if p not in waiting and frames.activity(stack) == "compiling"
    ]
    if not waiting or not set(finding.culprits) <= {*waiting, *builders}:
        return None
    if not (stalled or finding.culprits):
        return None
    wait = f"{who(waiting)} {verb(waiting, 'waits', 'wait')} for a compiler's lock"
    wait += at(site_of(stacks[waiting[0]]))
    if builders:
        place = at(site_of(stacks[builders[0]]))
        summary = f"{who_is(builders)} compiling{place}; {wait}"
        return Finding(causes.COMPILING, sentence(summary), builders, basis=Basis.STACK)
    return Finding(
        causes.FILE_LOCK,
        sentence(f"{wait}, and no rank here is building under it"),
        waiting,
        basis=Basis.STACK,
        unconfirmed=True,
        states=dict.fromkeys(waiting, causes.FILE_LOCK.name),
        next_steps=[
            "If no compiler runs (`pgrep -a 'ninja|nvcc|cc1plus'`), the lock is stale: remove the `lock` file"
            " from the build cache, such as ~/.cache/torch_extensions or ~/.cache/flashinfer."
        ],
    )
