"""Replacing a file whole or not at all, by writing a draft beside it and renaming that.

A writer locks its draft, and the system drops the lock when the process ends. So a draft that is
not locked has been abandoned. Windows needs no lock, since it deletes no file that is open.
"""

import os
import re
import shutil
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_DRAFT = re.compile(r"\.manopt-[0-9a-f]{32}\.tmp")


def write_atomically(target: Path, content: bytes) -> None:
    """Put `content` at `target`, or raise `OSError` and leave a file that is there as it was."""
    _remove_abandoned(target.parent)  # First, since they may be what fills the disk.
    while not _write(target, content):
        pass


def _write(target: Path, content: bytes) -> bool:
    """Returns False if another writer has taken the draft for an abandoned one.

    That can happen just before and after the lock is held, or where hosts do not share locks.
    """
    draft = target.with_name(f".manopt-{uuid.uuid4().hex}.tmp")
    draft.touch(exist_ok=False)
    try:
        with open(draft, "r+b") as file:
            with suppress(OSError):  # Some file systems have no locks.
                _lock(file)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError:
        if draft.exists():
            raise
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True


def _remove_abandoned(folder: Path) -> None:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _DRAFT.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(OSError):  # It is in use, gone, or another user's.
                    with open(entry, "rb") as file:
                        _lock(file)
                    os.unlink(entry)


def _lock(file: BinaryIO) -> None:
    """Lock until the file is closed, or raise `OSError`. Only a writer's lock excludes others."""
    if sys.platform != "win32":
        fcntl.flock(file, (fcntl.LOCK_EX if file.writable() else fcntl.LOCK_SH) | fcntl.LOCK_NB)
