"""Checks an adapter's hook points against the source of an engine's releases, without installing them.

    pip download --no-deps vllm==0.34.0 && python benchmarks/engines/hook_points.py vllm-0.34.0-*.whl

Exit 1 if a point that the adapter needs is gone.
"""

import argparse
import sys
import tempfile
import zipfile
from pathlib import Path

from wedgewatch.recorder import engines


def is_whole(wheel):
    engine, version, *_ = wheel.name.split("-")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if name.endswith(".py")])
        points = engines.hook_points(engine, Path(folder, engine))
    gone = [point for point in points if not point.found]
    print(f"{engine} {version}: {len(points) - len(gone)} of {len(points)} points")
    for point in gone:
        print(f"  {'optional' if point.optional else 'NEEDED'}  {point.path}  ({point.part})")
    return all(point.optional for point in gone)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheels", nargs="+", type=Path)
    results = [is_whole(wheel) for wheel in parser.parse_args().wheels]
    sys.exit(0 if all(results) else 1)
