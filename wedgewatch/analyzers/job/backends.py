"""What differs between torch.distributed's backends."""

from typing import NamedTuple

ROOTED = ("broadcast", "reduce", "gather", "scatter")  # on any backend, some ranks can finish these alone

LARGEST_BUFFERED = 4 << 20  # bytes: NCCL's default buffer for a connection


class Backend(NamedTuple):
    only_enqueues: bool = False  # a call returns once the op is on a GPU's stream
    buffers_sends: bool = False  # a small send can finish before its receive has started
    takes_short_messages: bool = False  # a receive accepts a message that is shorter than its buffer
    counts_all_ops: bool = True  # no op on a GPU gets past both the hooks and torch's own count
    dumps_at_timeout: bool = False  # torch saves its flight recorder; otherwise people do, at any moment


GLOO = Backend(takes_short_messages=True)
NCCL = Backend(only_enqueues=True, buffers_sends=True, dumps_at_timeout=True)
OTHER = Backend(buffers_sends=True, counts_all_ops=False)  # such as an engine's own collectives


def named(name: str) -> Backend:
    return NCCL if "nccl" in name else GLOO if name == "gloo" else OTHER
