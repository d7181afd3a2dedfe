"""Checks and writes the commands' output files."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replace a file atomically, so that a failed write leaves the old file as it was."""
    if isinstance(content, str):
        content = content.encode("utf-8", "replace")
    path = Path(path)
    if path.exists() and not path.is_file():
        # A pipe or a device cannot be replaced.
        path.write_bytes(content)
        return
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "draft")
        with open(draft, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def check_output(path: Path, others: Mapping[str, Path | None]) -> None:
    """Refuse an output path that cannot be written. Call this first, so that a long command does not fail at its end.

    others: the command's other files, which the output must not overwrite, by their names in the error message.
    """
    for name, other in others.items():
        if other is not None and _is_same_file(path, other):
            raise ValueError(f"{path} is the {name} itself: write to another file")
    if not _is_writable(path):
        raise ValueError(f"cannot write {path}: name a file in a folder that exists and is writable")


def _is_same_file(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    return path.resolve() == other.resolve()


def _is_writable(path: Path) -> bool:
    if path.is_dir():
        return False
    if path.exists() and not os.access(path, os.W_OK):
        return False
    if path.exists() and not path.is_file():
        return True  # `write_atomically` writes straight into a pipe or a device.
    # `write_atomically` makes its draft in the file's folder.
    return os.access(path.resolve().parent, os.W_OK)
