"""Copies a project to the temporary folder in which a test runs it."""

import contextlib
import os
import shutil
from pathlib import Path

# Muster makes new keys and state in the copy, and `.env` may hold keys that cost money.
LEFT_OUT = (".muster", ".env", "identities.toml", "muster.toml")
# Muster writes this file, so it must not be a link to the user's.
ALWAYS_COPIED = ("contracts.lock",)
# An entry of the project's folder that is larger than this would make every start slow, so it is linked.
MAX_COPIED_FILES, MAX_COPIED_BYTES = 1000, 64 << 20


def copy_project(project: Path, temporary: Path) -> Path:
    """Copies all but the manifest, and returns the copy.

    The copy has the project's own path below `temporary`, among links to everything around the project, so that a path
    such as `../shared` still leads to the same file.
    """
    copy = temporary / project.relative_to(project.anchor)
    copy.mkdir(parents=True, exist_ok=True)
    for original, mirror in zip(project.parents, copy.parents, strict=False):
        with contextlib.suppress(PermissionError):
            for name in os.listdir(original):
                if name not in LEFT_OUT:
                    with contextlib.suppress(FileExistsError):
                        (mirror / name).symlink_to(original / name)
    for entry in project.iterdir():
        if entry.name in LEFT_OUT:
            continue
        if entry.name in ALWAYS_COPIED:
            shutil.copyfile(entry, copy / entry.name)
        elif is_shared(entry) or temporary.is_relative_to(entry):
            (copy / entry.name).symlink_to(entry)
        else:
            copy_entry(entry, copy / entry.name)
    return copy


def is_shared(entry: Path) -> bool:
    """Whether the copy gets a link to this entry of the project's folder."""
    if entry.name == ".git" or os.path.exists(entry / "pyvenv.cfg"):
        return True
    files = size = 0
    waiting = [entry]
    while waiting and files <= MAX_COPIED_FILES and size <= MAX_COPIED_BYTES:
        path = waiting.pop()
        # Another process, such as `muster dev` or a parallel test, may remove a file at any time.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if path.is_dir() and not path.is_symlink():
                waiting += path.iterdir()
            else:
                files, size = files + 1, size + path.lstat().st_size
    return files > MAX_COPIED_FILES or size > MAX_COPIED_BYTES


def copy_entry(original: Path, copy: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if original.is_symlink():
            copy.symlink_to(original.readlink())
        elif original.is_dir() and os.access(original, os.R_OK | os.X_OK):
            copy.mkdir()
            for entry in original.iterdir():
                copy_entry(entry, copy / entry.name)
        elif original.is_file() and os.access(original, os.R_OK):
            # This keeps the time of the last change, so Python's compiled files stay valid.
            shutil.copy2(original, copy)
        else:
            copy.symlink_to(original)
