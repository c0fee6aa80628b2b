"""Real ranks on hosts that are namespaces. `scripts/test-hosts` runs those too slow for every change."""

import shutil
import sys

import pytest
from cluster import PORT, site
from harness import WEDGEWATCH, mentions, process

import wedgewatch

slow = pytest.mark.cluster
RUN = [*WEDGEWATCH, "run", "--"]
LONGER_THAN_A_STALL = 120  # steps


def test_every_host_names_a_culprit_on_one_of_them_and_sees_it_recover(cluster):
    hosts = cluster()
    hosts.torchrun()
    hosts.serves_quietly(LONGER_THAN_A_STALL)  # host0 has the requests, and never makes a token
    hosts.order("stuck", 1)
    for host in hosts:
        verdict = host.alarm()
        assert (verdict.verdict, verdict.culprits) == ("straggler", [1])
        assert "Rank 1 is on host host1." in verdict.summary
        assert process(verdict, 0).waits_on == verdict.culprit_ids
    (hosts.folder / "go-on").touch()
    for host in hosts:
        host.await_log("cleared")
        assert host.log.count("ALARM") == 1
    hosts.order("finish")
    for host in hosts:
        hosts.poll(lambda host=host: not host.processes(), "the ranks and the reporter to end")
        assert host.log.count("wedgewatch:") == 2, host.log
        assert not list(host.run_dir.glob("*.ring"))


@slow
def test_a_cycle_across_hosts_is_proven_and_stopped_on_each(cluster):
    hosts = cluster()
    hosts.torchrun(ranks=2, launcher=RUN, WEDGEWATCH_ACTION="stop", WEDGEWATCH_STALL_AFTER=600)
    hosts.order("cycle", 0)
    for host in hosts:
        verdict = host.alarm()
        assert (verdict.verdict, verdict.confidence) == ("deadlock", "proven")
        assert verdict.culprits == [0, 1, 2, 3]
        assert process(verdict, 0).site == site("closes the cycle")
        assert process(verdict, 3).site == site("takes")
    for host in hosts:
        hosts.poll(lambda host=host: host.started[0].poll() is not None and not host.processes(), "the stop")
        assert host.started[0].returncode == 75
        assert "cleared" not in host.log


@slow
@pytest.mark.parametrize("fault", ["stopped", "gil"])
def test_a_frozen_rank_does_not_silence_its_host_and_stop_reaches_all(cluster, fault):
    hosts = cluster(3)
    hosts.torchrun(WEDGEWATCH_ACTION="stop", WEDGEWATCH_STOP_AFTER=3, WEDGEWATCH_KILL_AFTER=1)
    hosts.order(fault, 1)
    for host in hosts:
        verdict = host.alarm()
        assert (verdict.verdict, verdict.cause, verdict.culprits) == ("straggler", fault, [1])
    for host in hosts:
        hosts.poll(lambda host=host: not host.processes(), "the stop")
        assert ("as host host1 is stopping it" in host.log) == (host.name != "host1"), host.log


@slow
@pytest.mark.parametrize(("launcher", "victim"), [((), 3), (RUN, 2)], ids=["alone", "run"])
def test_a_killed_rank_is_told_from_those_that_the_launchers_end(cluster, launcher, victim):
    hosts = cluster()
    hosts.torchrun(ranks=2, launcher=launcher)
    hosts.order("killed", victim)
    for host in hosts:
        verdict = host.alarm()
        assert (verdict.verdict, verdict.culprits) == ("dead_rank", [victim]), verdict.summary


@slow
def test_a_rank_killed_beside_the_store_is_named_there_and_nobody_else_is_blamed(cluster):
    hosts = cluster()
    hosts.torchrun(ranks=2)
    hosts.order("killed", 1)
    assert (hosts[0].alarm().verdict, hosts[0].alarm().culprits) == ("dead_rank", [1])
    assert hosts[1].alarm().culprits in ([1], [])  # the launcher may take the store before the news is out
    merged = wedgewatch.triage(*(host.specimens()[0] for host in hosts))
    assert (merged.verdict, merged.culprits) == ("dead_rank", [1])


@slow
def test_a_partition_is_unreachable_on_the_side_of_the_store_and_heals(cluster):
    hosts = cluster()
    hosts.torchrun()
    hosts[1].plug(False)
    verdict = hosts[0].alarm()
    assert (verdict.verdict, verdict.cause, verdict.culprits) == ("straggler", "unreachable", [1])
    assert process(verdict, 1).host == "host1"
    hosts[1].await_log("is watched from this host's view alone")
    assert "ALARM" not in hosts[1].log  # only host0 knew of the requests
    hosts[1].plug(True)
    hosts[0].await_log("cleared")
    hosts[1].await_log("is watched across its hosts again")


@slow
def test_a_killed_host_is_unreachable_and_not_dead(cluster):
    hosts = cluster(3)
    start_store(hosts[2])
    hosts.by_hand(f"tcp://host0:{PORT}", hosts[:2], WEDGEWATCH_STORE=f"tcp://host2:{PORT}")
    hosts.await_news(hosts[:2])
    hosts[1].power_off()
    verdict = hosts[0].alarm()
    assert (verdict.verdict, verdict.cause, verdict.culprits) == ("straggler", "unreachable", [1])


@slow
def test_a_killed_host_under_torchrun_blames_no_rank_that_was_left(cluster):
    hosts = cluster()
    hosts.torchrun(ranks=2)
    hosts[1].power_off()
    verdict = hosts[0].alarm()
    assert verdict.cause in ("unreachable", "out_of_sight")  # the store ends with the launcher
    assert "ranks 2-3 on host host1" in verdict.summary.lower()
    assert set(verdict.culprits) <= {2, 3}


def start_store(host):
    program = f"import signal, torch; s = torch.distributed.TCPStore('{host.name}', {PORT}, None, True); signal.pause()"
    return host.start(sys.executable, "-c", program)


@slow
def test_a_dead_store_is_said_once_and_raises_no_alarm(cluster):
    hosts = cluster(3)
    start_store(hosts[2])
    hosts.by_hand(f"tcp://host0:{PORT}", hosts[:2], WEDGEWATCH_STORE=f"tcp://host2:{PORT}")
    hosts.await_news(hosts[:2])
    for store in hosts[2].processes():
        store.kill()
    for host in hosts[:2]:
        host.await_log("is watched from this host's view alone")
    hosts.serves_quietly(LONGER_THAN_A_STALL)
    assert mentions(hosts[0].capture().warnings + hosts[0].capture().evidence, "one host alone")
    start_store(hosts[2])
    hosts.await_news(hosts[:2])
    hosts.order("stuck", 1)
    assert hosts[0].alarm().culprits == [1]
    assert hosts[0].log.count("view alone") == 1


@slow
def test_an_elastic_restart_is_a_new_job(cluster):
    hosts = cluster()
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=host0:{PORT}", "--rdzv-id=job", "--max-restarts=3"]
    hosts.torchrun(*rendezvous, ranks=2)
    hosts.order("killed", 3)
    for host in hosts:
        assert (host.alarm().verdict, host.alarm().culprits) == ("dead_rank", [3])
    enough = hosts.steps() + 2 * LONGER_THAN_A_STALL
    hosts.poll(lambda: hosts.steps() > enough, "the new ranks to serve")
    hosts.await_news()
    assert [len(host.specimens()) for host in hosts] == [1, 1]
    hosts.order("stuck", 2)
    for host in hosts:
        hosts.poll(lambda host=host: len(host.specimens()) == 2, "a second alarm")
        verdict = wedgewatch.triage(host.specimens()[1])
        assert (verdict.verdict, verdict.culprits, len(verdict.processes)) == ("straggler", [2], 4)


@slow
def test_a_file_store_carries_grace_and_is_left_clean(cluster):
    hosts = cluster()
    hosts.by_hand(f"file://{hosts.folder}/store")
    hosts.await_news()
    hosts.order("compile", 1)
    hosts.poll(lambda: hosts[0].capture().cause == "grace", "the grace of the other host")
    hosts.poll(
        lambda: process(hosts[0].capture(), 0).state == "waiting", "a second look, after a stall's time"
    )
    (hosts.folder / "go-on").touch()
    hosts.serves_quietly(10)
    hosts.order("finish")
    hosts.poll(lambda: not any(host.processes() for host in hosts), "the end")
    assert not (hosts.folder / "store.wedgewatch").exists()


@slow
def test_more_hosts_than_read_everything_all_the_time(cluster):
    hosts = cluster(5)
    hosts.by_hand(f"tcp://host0:{PORT}")
    hosts.await_news()
    hosts.serves_quietly(LONGER_THAN_A_STALL)
    follower = next(host for host in hosts if host.news()[0].elsewhere.overall)
    assert len(follower.capture().processes) == 5
    hosts.order("stuck", 3)
    for host in hosts:
        assert host.alarm().culprits == [3]


@slow
def test_specimens_taken_apart_with_no_store_are_merged(cluster, tmp_path):
    hosts = cluster()
    hosts.by_hand(f"tcp://host0:{PORT}", WEDGEWATCH_STORE="off")
    hosts.serves_quietly(LONGER_THAN_A_STALL)
    hosts.order("cycle", 0)
    hosts.poll(lambda: process(hosts[0].capture(), 0).site == site("closes the cycle"), "the cycle")
    assert not any(host.news() for host in hosts)
    for host in hosts:
        alone = host.capture()
        assert alone.verdict == "inconclusive"
        shutil.copytree(host.specimens()[-1], tmp_path / "sent" / host.name)
    verdict = wedgewatch.triage(tmp_path / "sent")
    assert (verdict.verdict, verdict.confidence, verdict.culprits) == ("deadlock", "proven", [0, 1])
