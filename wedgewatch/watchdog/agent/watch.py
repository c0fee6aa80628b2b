"""The watch over one job: look, step its episodes, and do what follows from them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import msgspec
from msgspec.structs import replace

from wedgewatch import debug
from wedgewatch.collectors.jobs import host_folders, run_folder
from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.collectors.specimens import specimen
from wedgewatch.evidence import causes
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout
from wedgewatch.watchdog import counters, judge, metrics, policy, sight, state_file
from wedgewatch.watchdog.agent.announcer import Announcer
from wedgewatch.watchdog.agent.claim import Claim
from wedgewatch.watchdog.agent.disagreements import Disagreements
from wedgewatch.watchdog.agent.events import Events
from wedgewatch.watchdog.agent.exporter import Exporter
from wedgewatch.watchdog.agent.idle_stacks import IdleStacks
from wedgewatch.watchdog.agent.instruments import Instruments
from wedgewatch.watchdog.agent.listener import JobHealth
from wedgewatch.watchdog.agent.mail import Mail
from wedgewatch.watchdog.agent.slow_ranks import SlowRanks
from wedgewatch.watchdog.agent.stopper import Stopper
from wedgewatch.watchdog.hosts.reporter import Link
from wedgewatch.watchdog.judge import Look
from wedgewatch.watchdog.notify import Receivers
from wedgewatch.watchdog.pacing import Pacer
from wedgewatch.watchdog.sampling import Sampling
from wedgewatch.watchdog.specimens import capture, leftovers
from wedgewatch.watchdog.state_file import JobState
from wedgewatch.watchdog.stopping import rules, stop

# All in seconds.
THAW_TAKES = 2.0  # until every process of a job that was paused has shown a heartbeat again
EXIT_TAKES = 5.0  # for which a process that has marked its exit counts as gone
BLINDNESS_COUNTS_AFTER = 2.0  # a process makes its ring again within a heartbeat
SAVE_BLINDNESS_EVERY = 5.0


@dataclass
class Setup:
    """What differs between `run`, a detached agent and one on a thread."""

    logs_here: bool = False
    receivers: Receivers | None = None
    on_alarm: Callable[[Verdict], object] | None = None
    inside_the_job: bool = False
    listen: str = ""


class Watch:
    def __init__(self, job: LiveJob, setup: Setup, events: Events, is_known: bool) -> None:
        """A job `is_known` if it has split from another that this agent watches."""
        self.job = job
        self.state = JobState()
        self.path = state_file.find(job)  # of the state
        self.leads = False
        self.finished = False  # the job is over, and all has been told
        self.stop_was_due = False  # it has ended by itself, in a wedge that it would have been stopped for
        self.pacer = Pacer()
        self.health: JobHealth | None = None  # where the job has asked for a listener
        self.is_unheard = False  # its listener can't be opened
        self._claim, self._mail, self._instruments = Claim(), Mail(setup.logs_here), Instruments()
        self._announcer = Announcer(self._mail, self._instruments, setup.on_alarm, setup.receivers)
        self._stopper, self._exporter = Stopper(self._instruments), Exporter(self._mail)
        self._disagreements, self._events, self._link = Disagreements(), events, Link(events.deaths)
        self._sampling, self._slow_ranks, self._idle_stacks = Sampling(), SlowRanks(), IdleStacks()
        self._look: Look | None = None
        self._saved, self._saved_at = b"", 0.0
        self._hold_until = 0.0
        self._blind_since: float | None = None
        self._suspicious = False
        self._is_known, self._logs_here = is_known, setup.logs_here
        self._has_rings = True
        self._kept_counts = counters.Counts()

    @cached_property
    def _user(self) -> str:
        return host_folders.user_name(self.job.owner)

    @property
    def is_busy(self) -> bool:
        """Whether something has been begun that should not be cut short."""
        telling = self.state.to_send or self._announcer.is_sending or self._mail.is_pending
        working = self._instruments.is_completing() or self._stopper.is_busy or self._link.is_closing
        working |= self._instruments.is_dumping
        return self.leads and bool(telling or working)

    @property
    def is_due(self) -> bool:
        """Whether the job is worth a look now."""
        if not self.leads or self.finished:
            return False
        eventful = self._suspicious or self.is_busy or self._blind_since is not None
        eventful &= self._look is None or time.monotonic() - self._look.at > 0.9 * layout.TICK
        holds_back = any(
            each.held and time.monotonic() > each.held_until for each in self.state.replicas.values()
        )
        exports = self.state.sample is not None and self._exporter.is_due and not self.pacer.is_idle
        return (
            self.pacer.is_due(self.job)
            or self._instruments.has_results
            or eventful
            or holds_back
            or self._slow_ranks.is_due(self.state)
            or exports
            or self._link.is_due()
        )

    def claim(self) -> None:
        """Takes or keeps the lead. An agent that takes it goes on from where the last one was."""
        led, self.leads = self.leads, not self.finished and self._claim.take(self.job)
        if led != self.leads:
            debug.log("%s job %s", "leading" if self.leads else "no longer leading", self.job.name)
        if not ((led and self.leads) or self.finished):
            self.path = state_file.find(self.job)
            self.state = state_file.read(self.path) if self.path.exists() or self.leads else self.state
            self._note_due_stop(None)
        if self.leads and not led:
            if self.job.rings[0].words[layout.AGENT_AT] and not (self._is_known or self.job.is_gone):
                self._mail.say(self.job, f"job {self.job.name} had lost its agent, and has a new one.")
            self._suspicious, self._is_known = True, False
            for path in map(capture.if_ours, self.state.specimens.values()):
                if path and not (path / specimen.INSTRUMENTS).exists():
                    self._instruments.complete(path, self.job, policy.settings_of(self.job))
        elif led and not self.leads:
            self._link.halt()
            self._sampling.halt()

    def release(self) -> None:
        self._sampling.halt()
        self._link.halt()
        self._mail.take_back(everything=True)
        self._claim.release()
        self.leads = False

    def lose_rings(self) -> None:
        """The job's rings have vanished, so what is in memory is all that is left to end its episodes."""
        self.release()
        self._has_rings = False
        if self.state.open:
            text = f"job {self.job.name} is no longer watched: its rings have been removed."
            self._mail.say(self.job, text)
        self.state.end("stopped" if stop.is_stopping(self.job) else "ended", time.monotonic())
        self._note_due_stop(None)

    def wind_up(self, others: list[LiveJob]) -> None:
        """The tick of a watch that has lost its rings."""
        self._instruments.collect()
        self._announcer.announce(self.job, self.state, self._save)
        self._announcer.send_news(self.job, self.state, self._save)
        telling = self.state.to_send or self._announcer.is_sending
        working = self._instruments.is_completing() or self._stopper.is_busy
        self.finished = self._export(others) and not (telling or working)

    def thawed(self) -> None:
        """The job may have been frozen too. That makes the living look stuck, until they have run again."""
        self._hold_until = time.monotonic() + THAW_TAKES

    def tick(self, began_ns: int, looks: bool, others: list[LiveJob]) -> None:
        if not self.leads:
            return
        if looks:
            self._follow()
            self._save()
        self._announcer.announce(self.job, self.state, self._save)
        self._announcer.send_news(self.job, self.state, self._save)
        self._mail.take_back()
        exported = self._export(others)
        if self.state.over and exported and not self.is_busy:
            self._tidy_up()
        self._claim.report(began_ns)

    def _follow(self) -> None:
        job, state = self.job, self.state
        self._instruments.collect()
        self._link.before_look()
        evidence = job.look(judge.OPS_IN_A_LOOK, self.pacer.agreements_to_read(job))
        self._events.mark_deaths(evidence.processes)
        look = self._look = Look(evidence)
        self._note_blindness(look)
        if not evidence.processes:
            return
        self.pacer.looked(job, look.clocks)
        self._sampling.keep(job, look)
        has_ended = self._has_ended(look)
        if has_ended and state.over:
            self._suspicious = False
            return leftovers.drop_helpers(job, keep=self.path.stem)
        state.over = False
        self._link.keep(job, has_ended)
        if stop.is_stopping(job):  # the deaths that follow are no news
            self._suspicious = True
        else:
            self._step(look, has_ended)
        has_ended = self._has_ended(look)
        if has_ended and self._link.has_said_all and not self._stopper.is_busy:
            self._say_standing_warnings()
            state.end("stopped" if stop.is_stopping(job) else "ended", time.monotonic())
            self._note_due_stop(look)
            self._link.leave()
        elif not has_ended:
            self._keep_house()

    def _say_standing_warnings(self) -> None:
        """A job that has run to its end may have had a slow rank, or have paired the wrong ops."""
        if self._logs_here and not stop.is_stopping(self.job):
            look = Look(self.job.look_here())
            told = look.late_ranks if self.state.slow.episode else []  # the end of that episode says it
            for warning in (each for each in look.verdict.warnings if each not in told):
                self._mail.say(self.job, f"job {self.job.name} ends with a warning: {warning}")

    def _step(self, bare: Look, has_ended: bool) -> None:
        job, state, seen, now = self.job, self.state, bare.verdict, time.monotonic()
        if bare.cause is causes.PAUSED:
            self.thawed()
        look: Look | None = bare
        if seen.alarm:
            look = self._instruments.judge(job, bare) or (bare if has_ended else None)
        elif not state.open:
            self._instruments.forget()
        # A thaw can make the living look stuck, but it makes nobody look dead.
        holds = now < self._hold_until and seen.verdict != "dead_rank" and not has_ended
        holds |= seen.trigger == "progress_clock" and self._sampling.is_starting(bare)
        self._idle_stacks.learn(bare, is_well=not (seen.alarm or state.open))
        resting = self._idle_stacks.resting(bare) if state.open else set()
        looks = sight.looks_by_replica(job, None if holds else look, state.replicas, resting)
        self._announcer.looks = looks
        debug.log("job %s: %s (%s), alarm %s", job.name, seen.verdict, seen.cause, seen.alarm)
        for replica, each in looks.items():
            state.step(replica, each.verdict if each else None, now, self._instruments.is_news and seen.alarm)
        if not has_ended:
            self._slow_ranks.follow(job, bare, state)
        self._suspicious = seen.alarm or bool(state.open) or has_ended
        self._save()
        self._announcer.announce(job, state, self._save)
        settings = policy.settings_of(job)
        unproven = [each.verdict for each in state.open.values() if not rules.is_final(each.verdict)]
        if unproven and look and seen.alarm and settings.action != "log":
            self._instruments.refresh_profiles(job, bare.evidence, max(each.severity for each in unproven))
        if (settings.action == "stop" or policy.addresses(job)) and not has_ended:
            self._stopper.consider(job, state, looks, settings, bare)
        for line in self._disagreements.news(job, bare):
            self._mail.say(job, line)

    def _has_ended(self, look: Look) -> bool:
        """On this host. A launcher may outlive all that did the work.

        The last process waits at its exit for this to be true, since its container may end with it.
        """
        here = judge.workers(look.evidence) or [p for p in look.evidence.processes if p.news_age is None]
        if not sight.is_whole(self.job, look):
            return False
        if all(map(judge.is_gone, here)):
            return True
        exits = [p.recording.exit_at if p.recording else 0.0 for p in here if not judge.is_gone(p)]
        if not all(exits) or any(ring.status.launcher for ring in self.job.rings):
            return False
        is_recent = time.monotonic() - max(exits) < EXIT_TAKES
        return self.state.over or (is_recent and bool(self.state.open or not look.work_is_left))

    def _note_due_stop(self, look: Look | None) -> None:
        asked, last = policy.settings_of(self.job), self.state.ended_in
        if last and asked.action == "stop" and not asked.dry_run:
            elsewhere = look and look.evidence.elsewhere
            self.stop_was_due |= rules.is_final(last.verdict) or bool(elsewhere and elsewhere.stopping)

    def _note_blindness(self, look: Look) -> None:
        lost, now = sight.lost_rings(self.job, look), time.monotonic()
        self._blind_since = (self._blind_since or now) if lost else None
        if lost and now - (self._blind_since or now) < BLINDNESS_COUNTS_AFTER:
            return
        if lost and not self.state.blind:
            self._mail.say(self.job, f"job {self.job.name} is not fully watched: {lost[0]}.")
        elif self.state.blind and not lost:
            self._mail.say(self.job, f"job {self.job.name} is fully watched again.")
        self.state.blind = lost

    def _keep_house(self) -> None:
        job = self.job
        leftovers.drop_helpers(job, keep=self.path.stem)
        if not self.state.replicas and self.path != (path := job.anchor.path.with_suffix(state_file.SUFFIX)):
            # The episodes belong with the ranks, which a launcher may replace, and not with the launcher.
            for suffix in (state_file.SUFFIX, state_file.SPARE_SUFFIX):
                self.path.with_suffix(suffix).unlink(missing_ok=True)
            self.path = path
        if not (job.anchor.removed or self.state.open):
            state_file.hold_room(self.path, job.owner)

    def _save(self) -> None:
        """A failure costs only a takeover: the episodes go on in memory."""
        if not self._has_rings:
            return
        state, now = self.state, time.monotonic()
        data = msgspec.json.encode(state)
        is_stale = state.blind and now - self._saved_at > SAVE_BLINDNESS_EVERY
        if data != self._saved or is_stale or (state != JobState() and not self.path.exists()):
            with debug.suppress(OSError):
                self.path.parent.mkdir(mode=0o700, exist_ok=True)
                state_file.write(self.path, state, self.job.owner)
                self._saved, self._saved_at = data, now

    def _export(self, others: list[LiveJob]) -> bool:
        """Brings the job's health and its metrics files up to date. Returns whether the files show it."""
        job, state, look = self.job, self.state, self._look
        listens, has_files = bool(policy.addresses(job)), bool(policy.metrics_files(job))
        if look is None or not (listens or has_files):
            return True
        self._keep_counts()
        sample = None if state.over else self._sample(look)
        if listens:
            unready = frozenset(self._unready(look))
            # A liveness probe would end the launcher too.
            is_due = self._stopper.is_due(job, state) and not policy.is_restarted_by_launcher(job)
            self.health = JobHealth(sample, unready, is_due) if sample else None
        if not has_files or (
            sample and not (self._exporter.is_due or time.monotonic() - look.at < layout.TICK)
        ):
            return True
        exported = self._exporter.export(job, sample, others)
        state.sample = sample and replace(sample, verdict=replace(sample.verdict, processes=[]))
        self._save()
        return exported

    def _sample(self, look: Look) -> metrics.JobSample:
        told = {replica: episode.verdict for replica, episode in self.state.open.items()}
        blind = bool(self.state.blind or self.is_unheard or sight.parts_off(look))
        return metrics.sample(look, told, self._user, blind, self.state.total_counts, self.state.slow_ranks)

    def _unready(self, look: Look) -> set[str]:
        """A replica that stalls behind a wedged one has no alarm of its own, and serves nothing either."""
        critical = {name for name, each in self.state.open.items() if each.verdict.severity == "critical"}
        stalled = {each.replica for each in look.clocks if each.overdue is not None} - {"", *self.state.open}
        return critical and critical | stalled

    def _keep_counts(self) -> None:
        state = self.state
        if state.earlier_counts is None:
            state.earlier_counts = counters.of_earlier_runs(self.job)
        if state.counts != self._kept_counts:
            self._kept_counts = state.counts
            counters.keep(self.job, state.total_counts)

    def _tidy_up(self) -> None:
        job = self.job
        if all(map(sight.has_left, job.rings)):
            if not leftovers.remove_if_spent(job, self.state):
                leftovers.keep_evidence_only(job)
            self.finished = True
        elif stop.is_stopping(job) and self.state.is_captured:
            # A parent that was spared may start new ranks, and their wedge is a new episode.
            for ring in filter(run_folder.is_gone, job.rings):
                run_folder.remove_ring(ring)
            self.finished = True
        if self.finished:
            debug.log("job %s is over", job.name)
