"""The helper that speaks for this host. No rank can silence it by holding the GIL or being stopped."""

import contextlib
import hashlib
import math
import threading
import time
from pathlib import Path

from wedgewatch.analyzers.clock import work_is_left
from wedgewatch.analyzers.job import Job
from wedgewatch.collectors import host_news, run_folder, summaries
from wedgewatch.collectors.run_folder import LiveJob, RunFolder
from wedgewatch.collectors.summaries import Life, Summary
from wedgewatch.evidence.base import InputError
from wedgewatch.recorder import layout
from wedgewatch.recorder.settings import Settings
from wedgewatch.watchdog import helpers, stop
from wedgewatch.watchdog.hosts import address
from wedgewatch.watchdog.hosts.bulletins import Bulletins
from wedgewatch.watchdog.hosts.connection import Connection, Lost
from wedgewatch.watchdog.hosts.deathwatch import Deathwatch
from wedgewatch.watchdog.hosts.exchange import Exchange, Picture
from wedgewatch.watchdog.hosts.roll import Roll
from wedgewatch.watchdog.watcher import Watcher

HURRY_FOR = 5.0  # after a death or a failure, since the store often goes soon afterwards
HURRY_FACTOR = 5
ROUNDS_AFTER_THE_END = 2
LINGERS_AFTER_A_DEATH = 3.0
LINGERS_AT_MOST = 15.0


def main(request: bytes) -> None:
    anchor, settings = helpers.decode(request, tuple[Path, Settings])
    folder = RunFolder(anchor.parent)

    def find() -> LiveJob | None:
        return next((job for job in folder.jobs() if job.anchor.path == anchor), None)

    if not (job := find()) or not (meeting := address.of(job)):
        return
    reporter, reserve = Reporter(job, meeting), _Reserve(anchor, settings)
    try:
        while (job := find()) and address.of(job) == meeting and reporter.report(job):
            reporter.rest()
    finally:
        reserve.halt()
        reporter.leave(over=job is not None and address.of(job) == meeting)
        reserve.watcher.finish()  # the rings can't be removed while they have a reporter


class _Reserve:
    """Watches when no other watcher does: all the ranks here may be stopped, frozen or gone."""

    def __init__(self, anchor: Path, settings: Settings) -> None:
        self.watcher = Watcher(settings, lambda ring: ring.path == anchor, outside=False, reserve=True)
        self._halted = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._halted.wait(layout.TICK):
            with contextlib.suppress(OSError, InputError):
                self.watcher.tick()

    def halt(self) -> None:
        """With a look at the last round's news, which goes stale as soon as the reporter leaves."""
        self._halted.set()
        self._thread.join(LINGERS_AT_MOST)
        with contextlib.suppress(OSError, InputError):
            self.watcher.finish()


class Reporter:
    def __init__(self, job: LiveJob, meeting: address.Address) -> None:
        self._anchor, self._owner = job.anchor.path, job.anchor.owner
        identity = (job.anchor.status.host, job.anchor.status.boot_id, self._anchor.stem)
        self._exchange = Exchange(hashlib.sha256(ascii(identity).encode()).hexdigest()[:16])
        self._connection = Connection(meeting)
        self._deathwatch = Deathwatch()
        self._bulletins = Bulletins()
        self._picture: Picture | None = None
        self._began_at = self._troubled_at = self._asked_at = -math.inf
        self._ended_at = self._bereft_at = math.inf
        self._trouble: object = None

    def report(self, job: LiveJob) -> bool:
        """One round. False once the job has ended here, and the others have had the time to hear it."""
        self._began_at = time.monotonic()
        self._deathwatch.noticed.clear()
        self._deathwatch.watch([ring for ring in job.rings if run_folder.is_member(ring)])
        evidence = job.look_here(summaries.OPS, summaries.OPS)
        host_news.mark_deaths(evidence.processes, self._deathwatch.deaths)
        view = Job(evidence)
        own = self._summary(job, view)
        picture = self._picture = self._round(own)
        picture.news.deaths = dict(self._deathwatch.deaths)
        with contextlib.suppress(OSError):  # a full tmpfs lets the news go stale, and its readers know that
            if self._anchor.exists():
                host_news.write(self._anchor, self._owner, picture.news, picture.mood)
        trouble = [(m.id, m.gone) for m in view.members if m.needed and (m.gone or m.failure)]
        if (state := (trouble, own.stopping, picture.awaits_news)) != self._trouble and any(state):
            self._trouble, self._troubled_at = state, time.monotonic()
        if not all(member.gone or member.recording.exit for member in view.working or view.members):
            if not (self._connection.loading or trouble or picture.news.elsewhere.stopping):
                self._bulletins.report(job.name, picture.news.elsewhere, self._exchange.roll.refused)
            return True
        return self._lingers(view, picture)

    def _summary(self, job: LiveJob, view: Job) -> Summary:
        ranks = [member for member in view.members if member.rank is not None]
        now = time.monotonic()
        deaths = [member.last_sign for member in ranks if member.gone]
        self._bereft_at = min(self._bereft_at, self._exchange.roll.first_death_at(), *deaths)
        born = min(member.recording.started_at for member in ranks or view.members)
        life = Life(now - born, now - self._bereft_at if self._bereft_at < math.inf else None)
        working = set(view.working)
        shared = [m.process for m in view.members if m in working or m.recording.closing_at]
        shared.sort(key=lambda process: process.rank is None and not process.role)
        return Summary(job.anchor.status.host, life, shared[: summaries.MAX_PROCESSES], stop.is_stopping(job))

    def _round(self, own: Summary) -> Picture:
        with contextlib.suppress(OSError):
            self._anchor.with_suffix(host_news.REQUEST_SUFFIX).unlink()
            self._asked_at = time.monotonic()
        wants_all = time.monotonic() - self._asked_at < host_news.REQUEST_DEADLINE
        try:
            if self._connection.open():
                self._exchange.reconnected(time.monotonic())
            return self._exchange.round(self._connection, own, time.monotonic(), wants_all)
        except Lost as lost:
            reason = str(lost)
        except Exception as error:  # well formed, and still nonsense
            reason, self._exchange.roll = f"what the store holds can't be used ({error!r:.120})", Roll()
        return self._exchange.cut_off(own, time.monotonic(), reason)

    def _lingers(self, view: Job, picture: Picture) -> bool:
        self._ended_at = min(self._ended_at, time.monotonic())
        since, period = time.monotonic() - self._ended_at, self._exchange.period
        orderly = any(member.recording.closing_at for member in view.members) or not (
            work_is_left(view) or any(m.needed and not m.left_cleanly for m in view.members)
        )
        needed = 0.0 if picture.news.elsewhere.lost else ROUNDS_AFTER_THE_END * period
        # A process that has marked its exit may yet be stuck in it, and its peers may wait for it.
        if not all(member.gone for member in view.working or view.members):
            self._ended_at = math.inf
            return True
        unsettled = not orderly and (since < LINGERS_AFTER_A_DEATH or picture.awaits_news)
        return since < LINGERS_AT_MOST and (since < needed or unsettled)

    def rest(self) -> None:
        hurries = time.monotonic() - self._troubled_at < HURRY_FOR
        period = self._exchange.period / (HURRY_FACTOR if hurries else 1)
        spent = time.monotonic() - self._began_at
        self._deathwatch.noticed.wait(max(period - spent, min(spent, period)))

    def leave(self, over: bool) -> None:
        """Unless the job is `over` here, it has turned out to need no reporter, or another one."""
        with contextlib.suppress(Lost):
            self._exchange.leave(self._connection)
        with contextlib.suppress(OSError):
            if over and self._picture and self._anchor.exists():
                host_news.write(self._anchor, self._owner, self._picture.news, self._picture.mood, last=True)
            else:
                self._anchor.with_suffix(host_news.SUFFIX).unlink()
