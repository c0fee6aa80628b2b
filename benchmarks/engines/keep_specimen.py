"""Copies a specimen of the campaign into specimens/, with short histories and no trace of this machine."""

import argparse
import sys
from pathlib import Path

import msgspec

sys.path.append(str(Path(__file__).parents[1]))

from record_specimens import keep, scrub

import wedgewatch
from wedgewatch.evidence.process import Process

OPS_KEPT = 64

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specimen", type=Path)
    parser.add_argument("name")
    parser.add_argument("--venv", type=Path, required=True, help="the engine's environment")
    parser.add_argument("--command", required=True, help="the campaign's command that made it")
    options = parser.parse_args()
    whole = wedgewatch.triage(options.specimen)
    folder = keep(options.specimen, options.name, whole.verdict, whole.culprits, options.command)
    for path in folder.glob("rings/*.json"):
        process = msgspec.json.decode(path.read_bytes(), type=Process)
        del process.recording.ops[:-OPS_KEPT]
        path.write_bytes(msgspec.json.encode(process).replace(b',{"name"', b',\n{"name"') + b"\n")
    scrub(folder, options.venv)
    kept = wedgewatch.triage(folder)
    if (kept.verdict, kept.culprits) != (whole.verdict, whole.culprits):
        sys.exit(f"shortened, it reads otherwise: {kept.summary}")
    print(kept.summary)
