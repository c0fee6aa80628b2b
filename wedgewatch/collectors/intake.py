"""Turns the paths that a user names into one body of evidence."""

from pathlib import Path

from wedgewatch.collectors import specimen, stored_rings
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.process import Evidence


def read_paths(paths: list[Path]) -> Evidence:
    """One bad path or file is named under `missing`. Raises InputError only if nothing can be used."""
    parts: list[Evidence] = []
    rings: list[Path] = []
    problems: list[str] = []
    for path in paths:
        try:
            if not path.exists():
                raise InputError(f"{path}: no such file or folder")
            specimens = [folder for folder in (path, *sorted(path.glob("*"))) if specimen.is_specimen(folder)]
            if specimens:
                parts.append(specimen.read(specimens[-1]))
                continue
            files = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
            found = [file for file in files if stored_rings.is_ring(file)]
            if not found:
                raise InputError(f"{path}: {'no ring or specimen in it' if files else 'the folder is empty'}")
            rings += found
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
        except InputError as error:
            problems.append(str(error))
    try:
        if rings:
            parts.append(stored_rings.read(rings))
    except InputError as error:
        problems.append(str(error))
    if not parts:
        raise InputError("; ".join(problems) or "no path was given")
    evidence = parts[0]
    for part in parts[1:]:
        known = {process.id for process in evidence.processes}
        evidence.processes += [process for process in part.processes if process.id not in known]
        evidence.gpus += part.gpus
        evidence.missing += part.missing
    evidence.missing += problems
    return evidence
