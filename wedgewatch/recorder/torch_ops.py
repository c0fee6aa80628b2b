"""What each ProcessGroup method is called in a report, and how to read its arguments."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from wedgewatch.recorder.layout import COLLECTIVE, NO_PEER, RECV, SEND, UNEVEN

# A tensor that gives the dtype, the bytes that all ranks must agree on, the peer or root
# within the group, the tag, and flags.
Description = tuple[Any, int, int, int, int]
NOTHING: Description = (SimpleNamespace(dtype="", is_cuda=False), 0, NO_PEER, 0, 0)
Args = tuple[Any, ...]  # the group comes first
Keywords = dict[str, Any]
Describe = Callable[[Args, Keywords], Description]


class Method(NamedTuple):
    op: str
    kind: int
    describe: Describe


def _measure(tensors: Any) -> tuple[Any, int]:
    """The first tensor and the bytes of all, in a tensor or in nested lists of them."""
    if not isinstance(tensors, list | tuple):
        return tensors, tensors.nbytes
    if len(tensors) == 1:
        return _measure(tensors[0])
    parts = [_measure(part) for part in tensors]
    return (parts[0][0] if parts else NOTHING[0]), sum(nbytes for _, nbytes in parts)


def _root(args: Args, position: int, keywords: Keywords) -> int:
    root: Any = args[position] if len(args) > position else keywords.get("opts", keywords.get("root", 0))
    return int(getattr(root, "rootRank", root))


def _whole(args: Args, _: Keywords) -> Description:
    tensors = args[1]
    if type(tensors) is list and len(tensors) == 1:
        tensor = tensors[0]
        return tensor, tensor.nbytes, NO_PEER, 0, 0
    return *_measure(tensors), NO_PEER, 0, 0


def _rooted(args: Args, keywords: Keywords) -> Description:
    return *_measure(args[1]), _root(args, 2, keywords), 0, 0


def _outputs(args: Args, _: Keywords) -> Description:
    return *_measure(args[1]), NO_PEER, 0, 0


def _inputs(args: Args, _: Keywords) -> Description:
    return *_measure(args[2]), NO_PEER, 0, 0


def _gather(args: Args, keywords: Keywords) -> Description:
    return *_measure(args[2]), _root(args, 3, keywords), 0, 0


def _scatter(args: Args, keywords: Keywords) -> Description:
    return *_measure(args[1]), _root(args, 3, keywords), 0, 0


def _all_to_all(args: Args, _: Keywords) -> Description:
    return *_measure(args[2]), NO_PEER, 0, UNEVEN


def _point_to_point(args: Args, keywords: Keywords) -> Description:
    if keywords:
        args = (
            *args,
            *(keywords[name] for name in ("tensors", "dstRank", "srcRank", "tag") if name in keywords),
        )
    _, tensors, peer, tag = args
    return tensors[0], tensors[0].nbytes, int(peer), int(tag), 0


def _any_source(args: Args, _keywords: Keywords) -> Description:
    _, tensors, tag = args
    return tensors[0], tensors[0].nbytes, NO_PEER, int(tag), 0


def _no_data(_: Args, __: Keywords) -> Description:
    return NOTHING


def _collectives(op: str, describe: Describe, methods: str) -> dict[str, Method]:
    return dict.fromkeys(methods.split(), Method(op, COLLECTIVE, describe))


# A rank's own share of an all_gather or a reduce_scatter may be uneven, so the total is what counts.
# torch has renamed several of these; each version has some of the names.
METHODS = {
    **_collectives("all_reduce", _whole, "allreduce allreduce_coalesced"),
    **_collectives("broadcast", _rooted, "broadcast"),
    **_collectives("reduce", _rooted, "reduce"),
    **_collectives(
        "all_gather",
        _outputs,
        "allgather _allgather_base all_gather_single allgather_coalesced"
        " allgather_into_tensor_coalesced all_gather_single_coalesced",
    ),
    **_collectives(
        "reduce_scatter",
        _inputs,
        "reduce_scatter _reduce_scatter_base reduce_scatter_single"
        " reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced",
    ),
    **_collectives("gather", _gather, "gather"),
    **_collectives("scatter", _scatter, "scatter"),
    **_collectives("all_to_all", _all_to_all, "alltoall alltoall_base all_to_all_single"),
    **_collectives("barrier", _no_data, "barrier"),
    "send": Method("send", SEND, _point_to_point),
    "recv": Method("recv", RECV, _point_to_point),
    "recv_anysource": Method("recv", RECV, _any_source),
}
MONITORED_BARRIER = Method("monitored_barrier", COLLECTIVE, _no_data)
