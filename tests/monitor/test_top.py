"""`top` on real jobs. The GPUs are fakes."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios

from harness import WEDGEWATCH, environment, poll
from monitor_jobs import SERVER, spinning, wedgewatch, with_nvml
from rich.console import Console

from wedgewatch.cli.top.screen import draw
from wedgewatch.cli.top.sight import JobSight, Sight


def test_like_ranks_share_a_row_and_all_fits_the_screen(launch):
    job = launch(
        """
        ww.set_pending(5)
        if rank == 2:
            time.sleep(600)  # stuck
        dist.all_reduce(t)  # waits
        """,
        4,
        action="log",
        stall_after=1,
        job="chat",
    )
    verdict = job.look_until(
        lambda verdict: verdict.alarm and verdict.culprits == [2] and verdict.stalled_for > 2
    )
    screen = wedgewatch("top", "--run-dir", job.run_dir, env=with_nvml(job.folder, spinning([]))).stdout
    assert max(map(len, screen.splitlines())) <= 80
    for row in (
        r"STRAGGLER +chat",
        r"no progress for .* 5 pending",
        rf"2 +\w+ .*{job.site('stuck')}",
        rf"0-1, 3 +waiting +all_reduce #1.* s +2 +{job.site('waits')}",
        r"GPU 0-3 spinning +100% busy +0% memory activity +140 W +70 GiB",
    ):
        assert re.search(rf"(?m)^.*{row}", screen), screen
    assert not job.specimens()

    crowd = Sight([JobSight(job.evidence(), verdict, "root", ended=False)] * 30)
    for width, height in ((80, 24), (40, 12), (200, 50)):
        console = Console(width=width)
        with console.capture() as captured:
            console.print(draw(crowd, "here", console, height))
        lines = captured.get().splitlines()
        assert len(lines) <= height and "more jobs" in lines[-1] and "STRAGGLER" in lines[2]


def test_in_a_terminal_it_follows_a_job_and_q_puts_the_terminal_back(launch):
    job = launch(SERVER, 0, action="log", stall_after=0.5)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    before, shown = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return text in shown

    command = [*WEDGEWATCH, "top", "--run-dir", job.run_dir, "--interval", "0.1"]
    top = subprocess.Popen(command, env=environment(TERM="xterm"), stdin=theirs, stdout=theirs)
    try:
        poll(lambda: shows(b"HEALTHY"))
        job.flag("wedge")
        poll(lambda: shows(b"STRAGGLER"))
        os.write(ours, b"q")
        poll(lambda: shows(b"\x1b[?1049l"), "the return from the alternate screen")
        assert top.wait(60) == 0 and termios.tcgetattr(theirs) == before
    finally:
        top.kill()
        os.close(ours)
        os.close(theirs)
