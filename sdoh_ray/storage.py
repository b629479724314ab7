"""Paths on a local disk or an object store, and writing to them without loss."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
    if is_local(path):
        return UPath(Path(path.path).expanduser().resolve())
    path = UPath(path, use_listings_cache=False)  # other nodes write there too
    try:
        with suppress(FileNotFoundError):
            path.fs.info(path.path)
    except Exception as error:  # each store has its own
        raise UserError(f"Cannot reach {place} ({first_line(error)}). Check the address and credentials.") from None
    return path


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


def check_lasting(folder: UPath) -> None:
    """A Ray job runs in a copy of its working folder, so a relative output would be deleted with that."""
    if "/runtime_resources/working_dir_files/" in str(folder):
        raise UserError("Ray deletes a job's working folder. Give -o a URL, or an absolute path on a shared mount.")


def files_below(folder: UPath) -> list[str]:
    """Those with any content. Stores show an empty folder as an empty file."""
    try:
        return [name for name, info in folder.fs.find(folder.path, detail=True).items() if info["size"]]
    except FileNotFoundError:  # a missing folder is merely empty
        raise UserError(f"There is no bucket for {folder}. Check its name, or create it.") from None


def check_vacant(folder: UPath) -> None:
    check_lasting(folder)
    if is_local(folder):
        is_taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    else:
        is_taken = bool(files_below(folder))
    if is_taken:
        raise UserError(f"{folder} already holds something. Give -o a new or empty folder.")


def write_whole(path: UPath, content: bytes, exclusive: bool = False) -> None:
    """Write a file so that a reader finds all of it or none, even after a kill."""
    if not is_local(path):
        _upload(path, content, exclusive)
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


def _upload(path: UPath, content: bytes, exclusive: bool) -> None:
    try:
        path.fs.pipe_file(path.path, content, mode="create" if exclusive else "overwrite")  # uploads are atomic
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot write {path} ({first_line(error)}). Check the bucket and credentials.") from None
    except OSError:  # stores differ in how they say that it exists
        if not (exclusive and path.exists()):
            raise
        if path.read_bytes() != content:  # else it is ours, from an attempt whose answer was lost
            raise FileExistsError(path) from None


@contextmanager
def new_folder(target: str | os.PathLike | UPath) -> Iterator[Path]:
    """A local draft that becomes `target` only if the block finishes."""
    target = locate(target)
    check_vacant(target)
    can_rename = is_local(target) and not os.path.ismount(target.path)
    parent = Path(target.parent.path if can_rename else tempfile.gettempdir())
    draft = parent / f".{target.name}.{uuid.uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    try:
        yield draft
        if can_rename:
            draft.replace(target.path)
        else:
            target.fs.put(f"{draft}/", target.path, recursive=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def download(source: UPath, folder: Path) -> None:
    """Copy a folder's contents into a local one."""
    source.fs.get(f"{source.path.rstrip('/')}/", f"{folder}/", recursive=True)
