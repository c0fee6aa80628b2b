"""The machine's clock is not ours to set, so wall_clock.c moves the clock of the job's processes alone."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harm_jobs import alarms, blames_rank_1, ends_well, resume, server, serves, stall


@pytest.fixture
def ahead(tmp_path):
    """The clock is a day ahead while this file exists."""
    return tmp_path / "ahead"


@pytest.fixture
def movable_clock(tmp_path, ahead):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    library, source = tmp_path / "wall_clock.so", Path(__file__).with_name("wall_clock.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return {"LD_PRELOAD": str(library), "AHEAD_WHILE": str(ahead)}


def test_jumps_of_the_wall_clock_raise_no_alarm_and_hide_none(launch, movable_clock, ahead):
    sees_the_jump = """
        def watch_the_clock():
            offset = time.time() - time.monotonic()
            while time.time() - time.monotonic() < offset + 80_000:
                time.sleep(0.05)
            flag(f"jumped-{rank}")
        threading.Thread(target=watch_the_clock).start()
    """
    job = launch(server(sees_the_jump), env=movable_clock)
    serves(job)
    ahead.touch()
    job.await_flag("jumped-0", "jumped-1")
    job.stays_quiet(2.5)
    ahead.unlink()
    job.stays_quiet(2.5)
    # A heartbeat that had ceased would read as a held GIL. The stalled rank polls, so it may be seen running.
    assert re.search(r"\((stuck|busy), ", stall(job))
    resume(job)
    assert len(alarms(job)) == 1 and blames_rank_1(job.specimens()[0])
    ends_well(job)
