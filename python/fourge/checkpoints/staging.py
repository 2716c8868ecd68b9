"""Writes a folder's new files aside, and puts them in place only once all are whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fourge.checkpoints.location import CONFIGURATIONS, is_standard


def checkpoint_files(folder: Path) -> list[str]:
    """Those that a new checkpoint replaces. Without the first ones, nothing takes the others for a model."""
    names = os.listdir(folder) if folder.is_dir() else []
    weights = sorted(name for name in names if is_standard(name.removesuffix(".index.json")))
    return [name for name in CONFIGURATIONS if name in names] + weights[::-1]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _swap_files(new: Path, folder: Path) -> None:
    """The folder itself must stay: it may be a mount point or someone's working directory.

    All old files leave before the first new one comes, so the two are never mixed.
    """
    last = checkpoint_files(new)[::-1]
    others = [name for name in os.listdir(new) if name not in last]
    leaving = checkpoint_files(folder) + [name for name in others if os.path.lexists(folder / name)]
    if folders := [name for name in leaving if (folder / name).is_dir()]:
        raise IsADirectoryError(f"{folder / folders[0]}: is a folder, but a file of that name is to be saved")
    old = Path(tempfile.mkdtemp(prefix=".fourge-old-", dir=folder))
    moves = [(folder / name, old / name) for name in leaving]
    moves += [(new / name, folder / name) for name in others + last]
    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            os.rename(source, target)
        _sync(folder)
    except BaseException:
        for source, target in reversed(started):
            if not os.path.lexists(source):
                os.rename(target, source)
        old.rmdir()
        raise
    shutil.rmtree(old)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to fill. Files of `folder` that belong to no checkpoint stay."""
    folder = folder.resolve()
    if (exists := folder.exists()) and not folder.is_dir():
        raise NotADirectoryError(f"{folder}: is a file, but a checkpoint is saved as a folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".fourge-new-", dir=folder if exists else folder.parent
    ) as private:
        new = Path(private, "files")  # with the usual permissions
        new.mkdir()
        yield new
        for path in (*new.iterdir(), new):
            _sync(path)
        if exists:
            _swap_files(new, folder)
        else:
            os.rename(new, folder)
