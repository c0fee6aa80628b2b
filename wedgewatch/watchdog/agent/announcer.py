"""Carries out the actions of a job's episodes: the specimen, the log line, `on_alarm` and the news."""

import json
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from wedgewatch import debug
from wedgewatch.collectors.jobs import side_files
from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.evidence.process import Evidence
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.watchdog import notify, policy, wording
from wedgewatch.watchdog.agent import contact
from wedgewatch.watchdog.agent.instruments import Instruments
from wedgewatch.watchdog.agent.mail import Mail
from wedgewatch.watchdog.background import Task
from wedgewatch.watchdog.episodes import Action, Gist
from wedgewatch.watchdog.judge import Look
from wedgewatch.watchdog.notify import Notice, Receivers
from wedgewatch.watchdog.specimens import capture
from wedgewatch.watchdog.state_file import JobState

# Seconds for which the first news waits for the slow evidence, which decides whether to wake somebody.
AWAIT_INSTRUMENTS_FOR = 8.0
DISK_DEADLINE = 5.0  # seconds; the specimens' disk may be the very cause of the wedge
MOST_UNSENT = 32


class Announcer:
    """An action leaves the saved state just before it is told, so the next agent tells none twice."""

    def __init__(
        self,
        mail: Mail,
        instruments: Instruments,
        on_alarm: Callable[[Verdict], object] | None,
        own: Receivers | None,
    ) -> None:
        self._mail, self._instruments, self._on_alarm = mail, instruments, on_alarm
        self.looks: dict[str, Look | None] = {}  # by replica, those that the episodes were last stepped with
        self._own = [own] if own else []
        self._receivers: list[Receivers] = []
        self._sending: Task[list[str]] | None = None

    @property
    def is_sending(self) -> bool:
        return self._sending is not None

    def announce(self, job: LiveJob, state: JobState, save: Callable[[], None]) -> None:
        while state.to_announce:
            action = state.to_announce[0]
            is_news = action.event in ("alarm", "change") and not action.is_on_slow_ranks
            trouble = self._capture(job, state, action) if is_news else ""
            del state.to_announce[0]
            self._queue_news(job, state, action)
            save()
            verdict = state.verdict_of(action.episode)
            if line := wording.log_line(action, verdict):
                critical = action.event in ("alarm", "change") and verdict.severity == "critical"
                self._mail.say(job, line + trouble, logging.ERROR if critical else logging.WARNING)
            if action.is_on_slow_ranks:  # a program may end itself in `on_alarm`, and this one works
                continue
            if action.event in ("alarm", "repeat"):
                self._mail.call_on_alarm(job, action.replica, verdict)
                if self._on_alarm:
                    self._on_alarm(verdict)
            elif action.event in ("recovered", "flapping"):
                self._mail.cancel_calls(action.replica)

    def _capture(self, job: LiveJob, state: JobState, action: Action) -> str:
        """Returns what went wrong, as the end of a log line."""
        settings, episode = policy.settings_of(job), action.episode
        if settings.action == "log" or (action.event == "alarm" and episode.id in state.specimens):
            return ""
        if specimen := capture.if_ours(state.specimens.get(episode.id)):
            shown = capture.read_verdict(specimen)  # the change may have come from its own slow evidence
            if shown is None or Gist.of(shown) != Gist.of(episode.verdict):
                evidence = self._evidence(job, action)
                self._instruments.complete(
                    specimen, job, settings, partial(capture.revise, specimen, evidence)
                )
            return ""
        evidence = self._evidence(job, action)
        writing = Task(lambda: capture.begin(evidence, settings.specimen_dir, episode.id))
        if (specimen := writing.wait(DISK_DEADLINE)) is None:
            return f" The capture failed: {writing.error or f'{settings.specimen_dir} does not answer'}"
        wanted = {each.episode.id for each in (*state.to_announce, *state.to_send)}
        wanted |= {e.id for each in state.replicas.values() for e in (each.episode, each.held) if e}
        state.specimens = {name: path for name, path in state.specimens.items() if name in wanted}
        state.specimens[episode.id] = str(specimen)
        self._instruments.complete(specimen, job, settings)
        return ""

    def _evidence(self, job: LiveJob, action: Action) -> Evidence:
        """The evidence for a specimen. If other replicas are wedged too, it is narrowed to this one."""
        look, told = Look(self._instruments.add_to(job.look())), action.episode.verdict
        if action.replica and Gist.of(look.verdict) != Gist.of(told):
            look = look.by_replica().get(action.replica) or look
        # A launcher may have ended the job since the alarm, and with it the waits that showed the wedge.
        if not look.verdict.alarm and (judged := self.looks.get(action.replica)) and judged.verdict.alarm:
            look = judged
        return replace(look.evidence, trigger=told.trigger)

    def _queue_news(self, job: LiveJob, state: JobState, action: Action) -> None:
        if action.event in notify.EVENTS and self._find_receivers(job):
            # A start or a change that has not gone out yet is outdated by a change.
            outdated = [
                a for a in state.to_send if action.event == "change" and a.episode.id == action.episode.id
            ]
            state.to_send = [*(a for a in state.to_send if a not in outdated), action][-MOST_UNSENT:]

    def send_news(self, job: LiveJob, state: JobState, save: Callable[[], None]) -> None:
        """One notice at a time, so that they arrive in order."""
        if self._sending and self._sending.done:
            for failure in self._sending.result or filter(None, [self._sending.error]):
                self._mail.say(job, f"the news of job {job.name} did not get out: {failure}")
            self._sending = None
        if self._sending or not state.to_send:
            return
        action = state.to_send[0]
        episode = next((each for each in state.open.values() if each.id == action.episode.id), action.episode)
        specimen = state.specimens.get(episode.id)
        is_fresh = time.monotonic() - episode.started - action.lasted < AWAIT_INSTRUMENTS_FOR
        if (
            specimen
            and action.event == "alarm"
            and is_fresh
            and self._instruments.is_completing(Path(specimen))
        ):
            return
        lasted = time.monotonic() - episode.started if episode in state.open.values() else action.lasted
        notice = Notice(
            notify.EVENTS[action.event], state.verdict_of(episode), lasted, action.replica, episode.id
        )
        receivers = self._find_receivers(job)
        del state.to_send[0]
        save()
        self._sending = Task(lambda: notify.send(notice, receivers))

    def _find_receivers(self, job: LiveJob) -> list[Receivers]:
        """Any process of the job may name some. Another user's command is never run."""
        found = []
        paths = [ring.path.with_suffix(contact.RECEIVERS_SUFFIX) for ring in job.rings]
        paths += {contact.receivers_of_run(job.folder, ring.status.launcher) for ring in job.rings}
        for path in filter(Path.exists, paths):
            with debug.suppress(OSError, ValueError, msgspec.MsgspecError):
                found.append(msgspec.convert(json.loads(side_files.read(path, own=True)), Receivers))
        self._receivers = found or self._receivers  # the folder may just have been removed
        return [*self._own, *self._receivers]
