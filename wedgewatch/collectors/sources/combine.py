"""Adds what all the files hold to one body of evidence."""

from wedgewatch.collectors.privacy.redact import redact
from wedgewatch.collectors.sources import limits, times
from wedgewatch.collectors.sources.base import Found
from wedgewatch.collectors.sources.flight import recordings as flight
from wedgewatch.collectors.sources.gpus import join_gpu
from wedgewatch.collectors.sources.merge import merge_processes
from wedgewatch.collectors.sources.nccl import ras
from wedgewatch.collectors.sources.runs import Runs
from wedgewatch.evidence.process import EarlierRun, Evidence, Process


def add_runs(evidence: Evidence, runs: Runs) -> None:
    """The last run is the evidence. Each earlier one becomes evidence of its own."""
    _add_files(evidence, runs.last.parts)
    evidence.runs = runs.count
    for run in runs.earlier:
        evidence.earlier.append(EarlierRun(Evidence(), times.spell(run.span.first_trouble)))
        _add_files(evidence.earlier[-1].evidence, run.parts)


def _add_files(evidence: Evidence, files: list[Found]) -> None:
    flight.add_recordings(files)
    evidence.ras = ras.add_processes(files) or evidence.ras
    recorded = {process.id for process in evidence.processes}
    by_old_id = merge_processes(files, evidence.processes)
    processes = list({id(process): process for process in by_old_id.values()}.values())
    highest = max((process.rank for process in processes if process.rank is not None), default=-1)
    stated_size = min(max((found.world_size for found in files), default=0), limits.PROCESSES)
    _add_messages(evidence, files, by_old_id)

    findings = [finding for found in files for finding in found.findings.values()]
    for process in processes:
        if process.id not in recorded:
            process.world_size = process.world_size or (stated_size if stated_size > highest else 0) or None
        _set_errors_aside(process)
    evidence.processes = sorted(processes, key=lambda process: (process.rank is None, process.rank or 0))
    for found in files:
        for gpu in found.gpus:
            join_gpu(evidence.gpus, gpu)
        evidence.missing += found.problems
        if found.pending is not None:
            evidence.pending = max(evidence.pending or 0, found.pending)
    evidence.findings += list(dict.fromkeys(map(redact, findings)))[: limits.FINDINGS_KEPT]


def _add_messages(evidence: Evidence, files: list[Found], by_old_id: dict[str, Process]) -> None:
    for found in files:
        for entry in found.logged.values():
            process = by_old_id.get(entry.process)
            entry.process, entry.text = process.id if process else "", redact(entry.text)
            evidence.logged.append(entry)
        for op in found.logged_ops:
            op.process = by_old_id[op.process].id
            evidence.logged_ops.append(op)


def _set_errors_aside(process: Process) -> None:
    """Keeps its last error among its dumps only if it has no other.

    A traceback shows the past, so a dump is the better sign of where a process is.
    """
    errors = [dump for dump in process.dumps if dump.is_past]
    dumps = [dump for dump in process.dumps if not dump.is_past]
    if not errors:
        return
    last = next((dump for dump in reversed(errors) if dump.stacks), errors[-1])
    last.error = redact(last.error or errors[-1].error)
    process.dumps = dumps or [last]
