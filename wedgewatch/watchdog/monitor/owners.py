"""Lets root act as a ring's owner, so that the kernel refuses whatever that user could not do."""

import contextlib
import os
import pwd
from collections.abc import Iterator

_NO_GROUP = 65534


@contextlib.contextmanager
def acting_as(uid: int) -> Iterator[None]:
    """For the whole process, so only within a worker. The real id changes too, since `kill` goes by it."""
    if os.geteuid() != 0 or uid == 0:
        yield
        return
    try:
        gid = pwd.getpwuid(uid).pw_gid
    except KeyError:
        gid = _NO_GROUP
    users, group_ids, groups = os.getresuid(), os.getresgid(), os.getgroups()
    try:
        os.setgroups([])
        os.setresgid(gid, gid, -1)
        os.setresuid(uid, uid, 0)
        yield
    finally:
        os.setresuid(*users)
        os.setresgid(*group_ids)
        os.setgroups(groups)
