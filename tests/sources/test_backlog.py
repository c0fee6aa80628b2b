import os
import socket

import pytest

from wedgewatch.collectors.jobs import backlog


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_a_connection_counts_until_its_own_process_accepts_it(family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with socket.socket(family) as listener, socket.socket(family) as client:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else "door")
        listener.listen()
        client.connect(listener.getsockname())
        assert backlog.of(os.getpid(), unread=False).connections == 1
        assert backlog.of(os.getppid(), unread=False) is None
        listener.accept()[0].close()
        assert backlog.of(os.getpid(), unread=False) is None
