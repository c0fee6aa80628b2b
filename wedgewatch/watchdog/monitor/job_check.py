"""Checks one job that has rings. It reports its agent's episodes, or without an agent steps them itself."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from wedgewatch import debug
from wedgewatch.collectors.jobs import host_folders
from wedgewatch.collectors.jobs.run_folder import LiveJob
from wedgewatch.evidence import causes
from wedgewatch.evidence.base import InputError
from wedgewatch.evidence.verdict import Verdict
from wedgewatch.recorder import layout
from wedgewatch.watchdog import episodes, policy, sight, state_file
from wedgewatch.watchdog.agent import claim, contact
from wedgewatch.watchdog.episodes import Gist
from wedgewatch.watchdog.judge import Look
from wedgewatch.watchdog.monitor import acts, gpus
from wedgewatch.watchdog.monitor.owners import acting_as
from wedgewatch.watchdog.monitor.results import JobReport, Request
from wedgewatch.watchdog.specimens import capture
from wedgewatch.watchdog.stopping import rules
from wedgewatch.watchdog.stopping.process_tree import ProcessTree

OPS_IN_A_LOOK = 256  # the whole history is read only for a job that is not well
# All in seconds.
AGENT_NEEDS = 3.0  # to raise an alarm that is due, or to be started again
AGENT_STARTS_WITHIN = 30.0
SETTLED_AFTER = 5.0  # until then, a job that has ended is left to its agent


class JobCheck:
    def __init__(self, job: LiveJob, request: Request, earlier: dict[str, JobReport], trusted: bool) -> None:
        """A job is `trusted` if it is this user's own, so that paths in its files may be used."""
        self._job, self._request, self._trusted = job, request, trusted
        self._ended = job.is_gone
        self._gpus_decided = False
        self._look_again()
        self._earlier = earlier.get(self.report.key)

    def _look_again(self) -> None:
        job = self._job
        self._look = Look(job.look(OPS_IN_A_LOOK, OPS_IN_A_LOOK))
        if not self._look.evidence.processes:
            raise InputError(self._look.evidence.missing[0])
        if self._look.verdict.severity != "ok" or self._ended:
            self._look = Look(job.look())
        self._state = state_file.read(state_file.find(job))
        key, user = f"{job.owner}:{job.rings[0].path.stem}", host_folders.user_name(job.owner)
        self.report = report = JobReport(key=key, name=job.name, user=user, hooks=True, ended=self._ended)
        verdict = replace(self._look.verdict)
        self._judge_as(verdict)
        self._work_is_left = self._ended and self._look.work_is_left
        if self._ended and not verdict.alarm:
            asked_to_end = any(ring.words[layout.CLOSING_AT] for ring in job.rings)
            wedged = bool(self._state.open or self._state.ended_in)
            last = f" Last seen: {verdict.summary}" if verdict.wedged else ""
            report.summary = f"It has ended, {'wedged' if wedged else 'with work pending'}.{last}"
            unwell = wedged or verdict.wedged or (self._work_is_left and not asked_to_end)
            report.state = verdict.severity = "warning" if unwell else "ok"

    def _judge_as(self, verdict: Verdict) -> None:
        acts.judge_as(self.report, verdict, self._look.evidence, self._request)

    def _patience_ends(self) -> float:
        """When to stop waiting for the agent."""
        return time.monotonic() + min(AGENT_NEEDS, (self._request.deadline - time.monotonic()) / 3)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Beside the rings, and so as their owner. A folder that can't be written costs no verdict."""
        with debug.suppress(OSError), acting_as(self._job.owner):
            yield

    @property
    def _token(self) -> str:
        """What ends the name of the specimen that this job has, or is to get."""
        episode = next(iter(self._state.open.values()), self._state.ended_in if self._ended else None)
        # For when the state is lost.
        remembered = self._earlier.token if self._earlier and self._earlier.alarm else ""
        return episode.id if episode else remembered or self._job.rings[0].path.stem[-8:]

    def _captured(self) -> str | None:
        own = capture.find(self._specimen_dir(), self._token)
        return self._state.specimens.get(self._token) or (str(own) if own else None)

    def is_history(self, neighbours: Sequence[LiveJob]) -> bool:
        """Whether it has ended, and there is nothing more to say of it."""
        is_outdated = not self.report.alarm and any(_is_restart(other, self._job) for other in neighbours)
        return self._ended and (self.report.state == "ok" or is_outdated or bool(self._captured()))

    def may_be_cleared(self) -> bool:
        last_sign = max(ring.time_of(layout.HEARTBEAT) for ring in self._job.rings)
        settled = self._ended and time.monotonic() - last_sign > SETTLED_AFTER
        return settled and not (self._request.settings.dry_run or contact.has_agent(self._job.rings[0].path))

    def remove_if_spent(self) -> bool:
        spent = bool(self._captured()) or not (self._work_is_left or self._state.open or self._state.ended_in)
        if spent:
            with self._writing():
                self._job.remove()
        return spent

    def await_agent(self) -> None:
        """Gives the agent a moment to raise its alarm, or to come back if it was killed."""
        job, waited = self._job, False
        until = self._patience_ends()
        while self._should_have_agent and time.monotonic() < until:
            if claim.is_watched(job) and (
                not self.report.alarm or state_file.read(state_file.find(job)).open
            ):
                break
            if not waited:
                with self._writing():
                    contact.wake_agent(job.rings[0].path)
            time.sleep(0.1)
            job.rings[0].refresh()
            waited = True
        if waited:
            self._look_again()

    @property
    def _should_have_agent(self) -> bool:
        is_paused = self._look.cause is causes.PAUSED  # and its agent may be too
        return not (self._ended or is_paused) and any(ring.status.locked for ring in self._job.rings)

    def ask_gpus(self) -> None:
        """Only they can tell a long computation, which is a warning, from a rank that is stuck."""
        before, evidence = self._look.verdict, self._look.evidence
        may_be_a_kernel = before.alarm and any(process.gpu_uuids for process in evidence.processes)
        is_in_doubt = (before.severity == "critical" or may_be_a_kernel) and before.confidence != "proven"
        if is_in_doubt and not self._ended:
            samples, trouble = gpus.sample(self._request.deadline)
            missing = [*evidence.missing, *[f"GPU samples: {trouble}"] * bool(trouble)]
            self._look = Look(replace(evidence, gpus=samples, missing=missing))
            self._gpus_decided = self._look.verdict.severity != "critical"
            self._judge_as(replace(self._look.verdict))

    def follow_episodes(self) -> None:
        job, report = self._job, self.report
        is_watched = claim.is_watched(job)
        if not (is_watched or self._ended):
            self._step_episodes()
        self._state = state = report.unsaved or state_file.read(state_file.find(job))
        own = self._look.verdict
        # The agent has seen profiles, and knows what it has announced. Only a recovery is newer than that.
        looks = sight.looks_by_replica(job, self._look, state.replicas)
        is_well = not own.alarm and all(looks[name] for name in state.open)
        if state.open and not (self._ended or self._gpus_decided or is_well):
            told = next(iter(state.open.values())).verdict
            if not own.alarm or Gist.of(told) != Gist.of(own):
                self._judge_as(replace(told, stalled_for=own.stalled_for))
            report.alarms = {
                name: (each.started, state.verdict_of(each)) for name, each in state.open.items()
            }
            others = list(state.open.items())[1:]
            report.notes += [f"Replica {name} is wedged too: {each.verdict.summary}" for name, each in others]
        elif own.alarm and not sight.is_whole(job, self._look):
            self._judge_as(replace(own, alarm=False, severity="ok"))
        elif state.slow.episode and is_watched and own.verdict == "healthy" and not own.alarm:
            told = state.slow.episode.verdict  # the agent has watched for longer than one look reaches back
            lines = [line for line in own.warnings if "steadily late" not in line]
            slow = replace(own, severity="warning", warnings=[told.summary, *lines])
            self._judge_as(slow)
        if report.alarm or self._ended:
            report.episode = next((each.started for each in state.open.values()), None)
            report.episode = report.episode or (self._earlier and self._earlier.episode) or time.monotonic()
            self._keep_specimen()
        self._note_blindness(is_watched)

    def _step_episodes(self) -> None:
        """As the agent would. Checks lie far apart, so whatever one sees counts at once."""
        job, lead, earlier = self._job, claim.Claim(), self._earlier and self._earlier.unsaved
        if not (self.report.alarm or self._state.replicas or earlier):
            return
        until = time.monotonic() + 1.0
        with self._writing():  # another check has it for a moment only, and a stuck agent for ever
            while not lead.take(job, from_stuck=False) and time.monotonic() < until:
                time.sleep(0.02)
        state = self.report.unsaved = earlier or state_file.read(state_file.find(job))
        for replica, look in sight.looks_by_replica(job, self._look, state.replicas).items():
            state.step(replica, look.verdict if look else None, time.monotonic(), settled=True)
        # An agent that starts later announces what is still up, and nothing that is over.
        current = {episode.id for episode in state.open.values()}
        state.to_announce = [action for action in state.to_announce if action.episode.id in current]
        with self._writing():
            state_file.write(state_file.find(job), state, job.owner)
            self.report.unsaved = None
        lead.release()

    def _keep_specimen(self) -> None:
        report, folder = self.report, self._specimen_dir()
        report.token = self._token
        agent_will = claim.is_watched(self._job) and policy.settings_of(self._job).action != "log"
        if not (agent_will or self._captured()):
            rings = self._job.rings if self._trusted else []
            acts.take_specimen(report, self._look.evidence, rings, folder, self._request, self._token)
        until = self._patience_ends()
        while agent_will and self._state.to_announce and time.monotonic() < until:  # it is writing one
            time.sleep(0.1)
            self._state = state_file.read(state_file.find(self._job))
        own = capture.find(folder, self._token)
        report.specimen, report.own_specimen = self._captured(), str(own) if own else None
        if report.verdict:
            report.verdict.specimen = report.specimen

    def _note_blindness(self, is_watched: bool) -> None:
        job, report = self._job, self.report
        reasons = [
            *sight.lost_rings(job, self._look),
            *self._state.blind * is_watched,
            *sight.parts_off(self._look),
        ]
        is_young = time.monotonic() - job.rings[0].status.started_at < AGENT_STARTS_WITHIN
        is_starting = (
            is_young and not job.rings[0].words[layout.AGENT_AT] and contact.has_agent(job.rings[0].path)
        )
        if self._should_have_agent and not (is_watched or is_starting):
            reasons.insert(0, "it has no agent that looks at it")
        if reasons and not self._ended:
            report.notes += [
                f"Job {report.name} is not fully watched: {why}." for why in dict.fromkeys(reasons)
            ]
            if report.state == "ok":
                report.state, report.summary = "unknown", f"It is not fully watched: {reasons[0]}."
        if report.sample and report.verdict:
            alarms = {name: verdict for name, (_, verdict) in report.alarms.items()}
            acts.sample(
                report, self._look, alarms, bool(reasons), self._state.total_counts, self._state.slow_ranks
            )

    def _specimen_dir(self) -> Path:
        if self._request.specimen_dir_chosen or not self._trusted:
            return self._request.settings.specimen_dir
        jobs_own = policy.settings_of(self._job).specimen_dir
        return jobs_own if jobs_own.is_absolute() else self._request.settings.specimen_dir

    def decide(self) -> None:
        job, report, request = self._job, self.report, self._request
        if not (request.probe or request.settings.action == "stop") or not report.alarm or self._ended:
            return
        if not ProcessTree(job).living():
            report.notes.append(
                f"Job {report.name} can't be stopped from here: it has its own pid namespace."
            )
            return
        worst = next((self._state.replicas[name] for name in self._state.open), episodes.State())
        decision = rules.judge(
            job, rules.Case(worst, request.stop_after or policy.settings_of(job).stop_after)
        )
        report.would_stop = decision.stop
        if not decision.stop:
            report.notes.append(f"A stop is not due for job {report.name}: {decision.reason}.")
        elif request.settings.action == "stop":
            specimen = report.specimen if self._trusted else report.own_specimen
            acts.stop_job(job, decision, report, specimen, self._specimen_dir(), request)


def _is_restart(job: LiveJob, ended: LiveJob) -> bool:
    """Whether `job` has taken the ended one's place: by its name, its program or a new container."""
    new, old = job.rings[0].status, ended.rings[0].status
    is_alike = job.name == ended.name or (
        bool(layout.GENERATED_JOB.fullmatch(new.job)) and new.name == old.name
    )
    return (
        (is_alike or new.pid_namespace != old.pid_namespace)
        and not job.is_gone
        and new.started_at > old.started_at
    )
