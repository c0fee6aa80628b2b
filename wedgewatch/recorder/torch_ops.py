"""What each ProcessGroup method is called in a report, and how to read its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

from wedgewatch.recorder.layout import COLLECTIVE, NO_PEER, RECV, SEND, UNEVEN

# A tensor that gives the dtype, the bytes that all ranks must agree on, the peer or root
# within the group, the tag, and flags.
Description = tuple[Any, int, int, int, int]
NOTHING: Description = (None, 0, NO_PEER, 0, 0)


class Method(NamedTuple):
    op: str
    kind: int
    describe: Callable[..., Description]  # takes the method's own arguments


def _measure(tensors: Any) -> tuple[Any, int]:
    """The first tensor and the bytes of all, in a tensor or in nested lists of them."""
    if not isinstance(tensors, list | tuple):
        return tensors, 0 if tensors.is_sparse else tensors.nbytes
    parts = [_measure(part) for part in tensors]
    return (parts[0][0] if parts else None), sum(nbytes for _, nbytes in parts)


def _root(options: Any, keywords: dict[str, Any]) -> int:
    root = keywords.get("opts", keywords.get("root", options)) if keywords else options
    return 0 if root is None else int(getattr(root, "rootRank", root))


def _whole(tensors: Any = None, *_: Any, **keywords: Any) -> Description:
    if type(tensors) is list and len(tensors) == 1 and not tensors[0].is_sparse:
        return tensors[0], tensors[0].nbytes, NO_PEER, 0, 0
    return *_measure(keywords["tensor"] if tensors is None else tensors), NO_PEER, 0, 0


def _rooted(tensors: Any = None, options: Any = None, *_: Any, **keywords: Any) -> Description:
    return *_measure(keywords["tensor"] if tensors is None else tensors), _root(options, keywords), 0, 0


# A rank's own share of a gather or a scatter may be uneven, but the total is the same everywhere.
def _outputs(outputs: Any, *_: Any, **__: Any) -> Description:
    return *_measure(outputs), NO_PEER, 0, 0


def _inputs(_outputs: Any, inputs: Any, *_: Any, **__: Any) -> Description:
    return *_measure(inputs), NO_PEER, 0, 0


def _gather(_outputs: Any, inputs: Any, options: Any = None, *_: Any, **keywords: Any) -> Description:
    return *_measure(inputs), _root(options, keywords), 0, 0


def _scatter(outputs: Any, _inputs: Any, options: Any = None, *_: Any, **keywords: Any) -> Description:
    return *_measure(outputs), _root(options, keywords), 0, 0


def _all_to_all(_outputs: Any, inputs: Any, *_: Any, **__: Any) -> Description:
    return *_measure(inputs), NO_PEER, 0, UNEVEN


def _point_to_point(tensors: Any, dstRank: Any = None, tag: Any = 0, srcRank: Any = None) -> Description:
    return tensors[0], tensors[0].nbytes, int(srcRank if dstRank is None else dstRank), int(tag), 0


def _any_source(tensors: Any, tag: Any) -> Description:
    return tensors[0], tensors[0].nbytes, NO_PEER, int(tag), 0


def _no_data(*_: Any, **__: Any) -> Description:
    return NOTHING


def _collectives(op: str, describe: Callable[..., Description], methods: str) -> dict[str, Method]:
    return dict.fromkeys(methods.split(), Method(op, COLLECTIVE, describe))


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
