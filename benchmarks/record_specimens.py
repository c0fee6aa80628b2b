"""Records the demo's scenarios into specimens/, with this machine's paths and name taken out."""

import argparse
import json
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from wedgewatch.cli.demo.scenarios import SCENARIOS

ROOT = Path(__file__).parents[1]


def scrub(folder: Path, *environments: Path) -> None:
    """`environments` are further virtual environments whose paths may appear."""
    library = f"lib/python{sysconfig.get_python_version()}"
    places = {
        **{str(environment): "/opt/venv" for environment in (Path(sys.prefix), *environments)},
        sysconfig.get_path("stdlib"): f"/usr/{library}",
        sys.base_prefix: "/usr",
        str(ROOT.parent / "shared"): "/opt",
        str(ROOT / "tests"): "/srv",
        str(ROOT): f"/opt/venv/{library}/site-packages",
    }
    (folder / "verdict.json").unlink(missing_ok=True)
    host = re.compile(rf"\b{re.escape(socket.gethostname())}(?=\b|_)")
    for path in list(folder.rglob("*.json")):
        text = path.read_text()
        for place, stand_in in places.items():
            text = text.replace(place, stand_in)
        text = re.sub(rf"{tempfile.gettempdir()}/[\w./-]+", "/tmp/scratch", text)
        path.unlink()
        path.with_name(host.sub("host", path.name)).write_text(host.sub("host", text))


def keep(source: Path, name: str, verdict: str, culprits: list[int], command: str) -> Path:
    target = ROOT / "specimens" / name
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)
    expected = {"verdict": verdict, "culprits": culprits, "command": command}
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    return target


def record(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "wedgewatch", "demo", name, "--specimen-dir", folder], check=True
        )
        (source,) = (path.parent for path in Path(folder).glob("*/manifest.json"))
        scenario = SCENARIOS[name]
        scrub(keep(source, f"demo-{name}", scenario.verdict, scenario.culprits, f"wedgewatch demo {name}"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    for scenario in parser.parse_args().scenarios:
        record(scenario)
