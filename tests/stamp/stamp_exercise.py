"""Checks a build of the extension with the standard library alone: [OPS for the check of leaks]."""

import os
import subprocess
import sys
from pathlib import Path


def run(stamp, script, *arguments, env=os.environ):
    command = [sys.executable, Path(__file__).with_name(script), *map(str, arguments)]
    result = subprocess.run(command, env={**env, "WEDGEWATCH_STAMP": stamp}, capture_output=True, text=True)
    assert result.returncode == 0 and not result.stderr, result.stderr
    return result.stdout.splitlines()


def compare_stamps(seed, steps, env=os.environ):
    """Returns the rings that both wrote."""
    *in_c, c_summary = run("c", "stamp_program.py", seed, steps, env=env)
    *in_python, python_summary = run("python", "stamp_program.py", seed, steps, env=env)
    for line, (one, other) in enumerate(zip(in_c, in_python, strict=True)):
        if one != other:
            at = max(next(n for n in range(len(one)) if one[n] != other[n]) - 200, 0)
            raise AssertionError(
                f"look {line}, {one[:40]}\nC:      {one[at:][:400]}\nPython: {other[at:][:400]}"
            )
    # The comparison says nothing unless the C code kept most calls to itself.
    assert c_summary.startswith("c ") and int(c_summary[2:]) > steps / 2 and python_summary == "python 0"
    return in_c


if __name__ == "__main__":
    looks = sum(len(compare_stamps(seed, 400)) for seed in range(3))
    print(f"Python {sys.version.split()[0]}: both stamps wrote the same ring at {looks} looks")
    print(*run("c", "stamp_sites.py"))
    print(*run("c", "stamp_hazards.py", *sys.argv[1:]))
