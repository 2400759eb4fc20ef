"""Making a fork wait while another thread imports a backend or builds a kernel.

The child would inherit that thread's locks, of modules and of files, and nobody to release them.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# Before a fork, the latest hook runs first. filelock's stops all use of file locks, so ours must be the later one, or
# the thread that we wait for could never release its lock.
import filelock  # noqa: F401

_changed = threading.Condition()
_depths = Counter[int]()  # by thread


@contextmanager
def delaying_forks() -> Iterator[None]:
    thread = threading.get_ident()
    with _changed:
        _depths[thread] += 1
    try:
        yield
    finally:
        with _changed:
            _depths[thread] -= 1
            if not _depths[thread]:
                del _depths[thread]
                _changed.notify_all()


def _wait() -> None:
    """A thread that forks as a part of its own work goes ahead, or two of those would wait for each other."""
    _changed.acquire()
    _changed.wait_for(lambda: not _depths or threading.get_ident() in _depths)


def _resume_in_child() -> None:
    for thread in set(_depths) - {threading.get_ident()}:
        del _depths[thread]
    _changed.release()


os.register_at_fork(before=_wait, after_in_parent=_changed.release, after_in_child=_resume_in_child)
