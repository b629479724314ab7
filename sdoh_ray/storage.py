"""Paths on a local disk or an object store, and writing to them without loss."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from upath import UPath

from sdoh_ray.errors import UserError, first_line


def locate(place: str | os.PathLike | UPath) -> UPath:
    """A path or URL that means the same in every process."""
    try:
        path = UPath(place)
        path.fs  # noqa: B018 (imports the store's client)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {place}: {first_line(error)}.") from None
    return UPath(Path(path.path).expanduser().resolve()) if is_local(path) else path


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def cache_home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "sdoh-ray")
    return Path(os.environ.get("SDOH_CACHE") or default).expanduser()


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """A folder in this machine's cache. Of many processes that miss it, one builds it and the rest wait."""
    folder = cache_home() / name
    if not folder.exists():
        from filelock import FileLock

        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                with new_folder(folder) as draft:
                    build(draft)
    return folder


def check_vacant(folder: UPath) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already holds something. Give -o a new or empty folder.")


def write_whole(path: UPath, content: bytes, exclusive: bool = False) -> None:
    """Write a file so that a reader finds all of it or none, even after a kill."""
    if not is_local(path):
        path.fs.pipe_file(path.path, content, mode="create" if exclusive else "overwrite")  # uploads are atomic
        return
    if exclusive and path.exists():
        raise FileExistsError(path)
    partial = Path(path.parent.path, f".{path.name}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path.path)


@contextmanager
def new_folder(target: str | os.PathLike | UPath) -> Iterator[Path]:
    """A local draft that becomes `target` only if the block finishes."""
    target = locate(target)
    check_vacant(target)
    parent = Path(target.parent.path if is_local(target) else tempfile.gettempdir())
    draft = parent / f".{target.name}.{uuid.uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    try:
        yield draft
        if is_local(target):
            draft.replace(target.path)
        else:
            target.fs.put(f"{draft}/", target.path, recursive=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def download(source: UPath, folder: Path) -> None:
    """Copy a folder's contents into a local one."""
    source.fs.get(f"{source.path.rstrip('/')}/", f"{folder}/", recursive=True)
