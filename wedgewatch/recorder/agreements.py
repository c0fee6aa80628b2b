"""`agree`: records a digest of a value that ranks must share. Readers do the comparing."""

import hashlib
import json
import time
import zlib
from typing import Any

from wedgewatch.recorder import layout, names, state, torch_groups
from wedgewatch.recorder.ring import Ring

_calls: dict[int, int] = {}  # by name, for callers that give no step


def agree(name: object, value: object, step: int | None, group: Any, strict: bool) -> None:
    with state.guarded("agree"):
        tables = state.open_tables()
        if tables is None:
            return
        text, members = str(name)[: names.MAX_LENGTH], torch_groups.members_of(group)
        if not text or members is None:
            return
        label = names.intern(text, "label")
        if step is None:
            step = _calls[label] = _calls.get(label, 0) + 1
        scope = label and names.whole(json.dumps(layout.as_runs(members)))
        if not scope:  # it would be compared with values that have nothing to do with it
            state.switch_off("comparing new values", "the program has made up too many names")
            return
        digest = int.from_bytes(hashlib.blake2b(_canonical(value), digest_size=8).digest(), "little")
        fields = (label, scope, names.caller_site(2), bool(strict), int(step), digest, time.monotonic_ns())
        number = tables.next_agreement()
        _write(tables.ring, layout.AGREEMENTS_AT, number % layout.AGREEMENTS, (number, *fields))
        tables.ring.words[layout.AGREE_HEAD] = number
        if strict:
            tables.ring.words[layout.AGREE_STRICT] = 1
        if step % layout.SPARSE_STEP == 0:
            position = tables.next_sparse_agreement() % layout.SPARSE_AGREEMENTS
            _write(tables.ring, layout.SPARSE_AGREEMENTS_AT, position, (number, *fields))


def _write(ring: Ring, table: int, position: int, fields: tuple[int, ...]) -> None:
    record = layout.AGREEMENT.pack(*fields)
    start = 8 * (table + position * layout.AGREEMENT_WORDS)
    ring.bytes[start : start + 8 * layout.AGREEMENT_WORDS] = record + zlib.adler32(record).to_bytes(
        8, "little"
    )


def _canonical(value: Any) -> bytes:
    """The same bytes for equal values in any process: no addresses, and no hash order."""
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if value is None or isinstance(value, str | int | float):
        return repr(value).encode(errors="replace")
    if isinstance(value, dict):
        return _canonical({(_canonical(key), _canonical(item)) for key, item in value.items()})
    if isinstance(value, set | frozenset):
        return _canonical(sorted(map(_canonical, value)))
    if isinstance(value, list | tuple):
        return b"".join(b"%d:%b" % (len(part), part) for part in map(_canonical, value))
    if hasattr(value, "tolist"):
        if not getattr(value, "is_cpu", True):
            raise TypeError("reading a device tensor would wait for the device; pass a host value")
        return _canonical(value.tolist())
    text = repr(value)
    if " at 0x" in text:
        raise TypeError(f"a {type(value).__name__} prints its address; pass numbers, text or containers")
    return text.encode(errors="replace")
