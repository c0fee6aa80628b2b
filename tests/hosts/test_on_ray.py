"""A Ray cluster of two hosts, whose actors are gloo ranks."""

import importlib.util
import secrets
import sys
import textwrap

import pytest
from cluster import PORT, SERVER

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed"),
]
DRIVER = f"""
    import ray

    @ray.remote(num_cpus=0)
    class Rank:
        def serve(self, rank):
            import runpy
            runpy.run_path("{SERVER}")["serve"]("tcp://host0:{PORT}", rank, 2)

    ray.init("192.0.2.1:6379", _node_ip_address="192.0.2.1")
    ranks = [Rank.options(resources={{f"host{{n}}": 1}}).remote() for n in range(2)]
    ray.get([actor.serve.remote(rank) for rank, actor in enumerate(ranks)])
"""


def test_rays_store_carries_the_news_while_the_rank_with_torchs_is_stopped(cluster):
    hosts = cluster()
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    for host in hosts:
        host.env |= token | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": "/mnt"}
        role = ["--address=192.0.2.1:6379"] if host.number else ["--head", "--include-dashboard=false"]
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", *role, "--disable-usage-stats"]
        start += [f"--node-ip-address={host.address}", f'--resources={{"{host.name}": 1}}', "--num-cpus=0"]
        # Ray's sockets need a short path, and each host its own.
        host.start(
            "sh", "-ec", 'mount -t tmpfs ray /mnt; exec "$@"', "-", *start, "--object-store-memory=80000000"
        )
        host.await_log("Ray runtime started")
    hosts[0].start(sys.executable, "-c", textwrap.dedent(DRIVER))
    hosts.await_news()
    hosts.serves_quietly(120)
    hosts.order("stopped", 0)
    for host in hosts:
        verdict = host.alarm()
        assert (verdict.verdict, verdict.cause, verdict.culprits) == ("straggler", "stopped", [0])
        assert "Rank 0 is on host host0." in verdict.summary
