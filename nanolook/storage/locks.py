"""Lets one process or thread into a folder at a time. A killed holder does not keep its lock."""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from nanolook.errors import UserError

LEASE = 30.0  # seconds after which a holder that has stopped renewing its lease counts as dead
ONE_LOOK = 0.1  # seconds; enough to take a free lease, or that of a dead process on this machine


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """It does not make the folder, which another writer may just have removed as abandoned."""
    busy = UserError(f"another process is using {folder}; stop it or use another")
    with open(folder / ".lock", "ab") as file, ExitStack() as held:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise busy from None
        except OSError:  # some Lustre and NFS mounts have no flock
            try:
                held.enter_context(_take_lease(folder / ".lease", wait))
            except filelock.Timeout:
                raise busy from None
        yield


def _take_lease(path: Path, wait: bool) -> AbstractContextManager[object]:
    """FileLock's own fallback is only for ENOSYS, and never frees another machine's lock."""
    lease = filelock.SoftFileLease(path, lease_duration=LEASE)
    with suppress(filelock.Timeout):
        return lease.acquire(timeout=ONE_LOOK)
    while True:
        # A holder on this machine is alive. Of one elsewhere, only its lease running out can tell.
        owner = lease.owner
        is_here = owner is not None and owner.hostname == socket.gethostname()
        try:
            return lease.acquire(timeout=0 if is_here and not wait else 1.5 * LEASE)
        except filelock.Timeout:
            if owner is None and _is_blank(path):
                path.unlink(missing_ok=True)
            elif not wait:
                raise


def _is_blank(path: Path) -> bool:
    """A holder that is killed before it has written its name leaves a lease that never runs out."""
    with suppress(FileNotFoundError):
        return path.stat().st_size == 0
    return False
