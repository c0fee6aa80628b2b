"""What a front end has in hand, under the real uvicorn."""

import asyncio
import importlib.util
import socket

import pytest
import uvicorn

import wedgewatch
from wedgewatch.recorder import layout, state
from wedgewatch.recorder.engines import arrivals, hooks


@pytest.fixture
def in_hand(tmp_path):
    wedgewatch.install(run_dir=tmp_path)
    state.open_tables()
    hooks.attach(arrivals.EVENT_LOOP, importlib.util.find_spec)
    yield lambda: state.tables.ring.words[layout.IN_HAND]
    wedgewatch.uninstall()


async def ask_once(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started:
            await asyncio.sleep(0.01)
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        await reader.read()
        writer.close()
        server.should_exit = True
        await serving


@pytest.mark.parametrize("fails", [False, True])
def test_a_request_is_in_hand_until_it_is_answered_though_its_task_goes_on(in_hand, fails):
    counts = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"a token", "more_body": True})
        counts.append(in_hand())
        if fails:
            raise RuntimeError("in the middle of a stream")
        await send({"type": "http.response.body"})
        counts.append(in_hand())

    asyncio.run(ask_once(app))
    assert counts == ([1] if fails else [1, 0])
    assert in_hand() == 0
