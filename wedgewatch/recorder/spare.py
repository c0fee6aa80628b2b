"""Room that each ring holds back, so that an alarm's files can be written when the tmpfs is full."""

import os
from pathlib import Path

SUFFIX = ".spare"
BYTES = 64 * 1024


def hold(ring: Path) -> None:
    descriptor = os.open(ring.with_suffix(SUFFIX), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.posix_fallocate(descriptor, 0, BYTES)
    except OSError:
        release(ring)
        raise
    finally:
        os.close(descriptor)


def release(ring: Path) -> None:
    ring.with_suffix(SUFFIX).unlink(missing_ok=True)
