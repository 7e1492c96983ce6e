"""Any fsspec file system. Paths are URLs, and only calls that take a name literally are used."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote

import fsspec

from ckptkit.errors import logger
from ckptkit.storage.base import BLOCK_SIZE, Entry, Lock, Reader, Storage, Writer, read_bytes
from ckptkit.storage.credentials import WEB_SCHEMES, Url
from ckptkit.storage.retries import Retrier, is_transient
from ckptkit.storage.temporary import temporary_name
from ckptkit.storage.thread_locks import ForkSafeLock

T = TypeVar("T")

CONNECTIONS = 16
PAGE_SIZE = 256 << 10

_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "s3fs"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("abfs", "abfss", "az"), "adlfs"),
}
_ONLY_A_FILE = (
    "The URL has a query or a fragment ('?...' or '#...'), so it can only name a single file. "
    "For a directory, leave that part out and give the driver's settings in storage_options"
)
_CACHED_PAGES = 64
_memory_turn = ForkSafeLock()


def check_driver(scheme: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        if package := _PACKAGES.get(scheme):
            raise ImportError(f"{scheme}:// URLs need the package {package}: pip install {package}") from error
        raise type(error)(f"there is no fsspec driver for {scheme}:// URLs ({error})") from None
    # Its first call imports a module. On a save's thread that could leave the module locked in a forked child.
    fsspec.core.url_to_fs(os.curdir)


class RemoteStorage(Storage):
    """Files behind an fsspec driver. A directory that does not exist counts as empty, as it does in a bucket."""

    has_costly_reads = True
    may_act_after_failure = True
    requests_at_once = CONNECTIONS

    def __init__(self, url: Url, shown_as: str, options: dict[str, Any], retrier: Retrier) -> None:
        self.retrier = retrier
        self._scheme = url.start.partition(":")[0]
        login, login_options = _login_for_driver(url, fsspec.get_filesystem_class(self._scheme))
        self._start, self._shown_start = url.start + login, url.shown_start
        self._url, self._shown_as = self._start + url.address + url.query, shown_as
        self._query = url.query
        self._options: dict[str, Any] = {**login_options, **options}
        self._has_buckets = self._scheme in _PACKAGES
        self._has_directories = not self._has_buckets and self._scheme != "memory"
        self._has_seen_bucket = False
        self._driver: tuple[int, Any] | None = None
        self._connecting = ForkSafeLock()
        # Drivers with an event loop are made for threads. Others may have a single connection.
        self._is_concurrent = fsspec.get_filesystem_class(self._scheme).async_impl
        self._turn: AbstractContextManager[Any] = _memory_turn if self._scheme == "memory" else ForkSafeLock()

    @property
    def fs(self) -> Any:
        """The fsspec driver. It is not shared, since its settings are changed, and it is made again after a fork."""
        with self._connecting:
            if self._driver is None or self._driver[0] != os.getpid():
                self._driver = os.getpid(), self._connect()
            return self._driver[1]

    def _connect(self, **overrides: Any) -> Any:
        options = {**self._options, "use_listings_cache": False, "skip_instance_cache": True, **overrides}
        return fsspec.core.url_to_fs(self._url, **options)[0]

    def native(self, path: str) -> str:
        """The driver's own name for a path. A signed URL keeps its signature."""
        url = self._url.rstrip("/") if path == self._shown_as else self._with_login(path)
        return self.fs._strip_protocol(url)  # type: ignore[no-any-return]

    def _with_login(self, path: str) -> str:
        return self._start + path[len(self._shown_start) :] if path.startswith(self._shown_start) else path

    def request(self, path: str, call: Callable[[Any, str], T], *, repeatable: bool = True) -> T:
        """Run `call(driver, native path)`, translating its errors, and retrying it if it is `repeatable`."""

        def attempt() -> T:
            with nullcontext() if self._is_concurrent else self._turn:
                try:
                    return call(self.fs, self.native(path))
                except FileNotFoundError:
                    self._check_bucket(path)
                    raise

        return (self.retrier.call if repeatable else self.retrier.once)(path, attempt)

    def join(self, directory: str, name: str) -> str:
        self._check_directory(directory)
        return _joined(directory, name)

    def split(self, path: str) -> tuple[str, str]:
        scheme, _, rest = path.partition("://")
        parent, _, name = rest.rpartition("/")
        return f"{scheme}://{parent}", name

    def resolve(self, path: str) -> str:
        return path

    def identity(self, path: str) -> str:
        return fsspec.utils.tokenize(self._with_login(path), sorted(self._options.items()))  # type: ignore[no-any-return]

    def stat(self, path: str) -> Entry:
        with self._explaining_query(path):
            return self._stat(path)

    def _stat(self, path: str) -> Entry:
        return _entry(self.request(path, lambda fs, native: fs.info(native)))

    def names(self, directory: str) -> list[str]:
        return list(self.entries(directory))

    def entries(self, directory: str) -> dict[str, Entry]:
        with self._explaining_query(directory):
            entries = self._entries(directory)  # first, so that a file still raises NotADirectoryError
        self._check_directory(directory)
        return entries

    def _entries(self, directory: str) -> dict[str, Entry]:
        def list_it(fs: Any, native: str) -> dict[str, Entry]:
            found = {info["name"].rstrip("/"): info for info in self._listing(fs, native)}
            if (itself := found.pop(native.rstrip("/"), None)) and itself["type"] == "file" and itself["size"]:
                raise NotADirectoryError
            return {name.rpartition("/")[2]: _entry(info) for name, info in found.items()}

        with suppress(FileNotFoundError):
            return self.request(directory, list_it)
        return {}

    def _listing(self, fs: Any, native: str) -> list[dict[str, Any]]:
        return fs.ls(native, detail=True)  # type: ignore[no-any-return]

    def open(self, path: str, *, once: bool = False) -> AbstractContextManager[Reader]:
        def fetch(offset: int, buffer: memoryview) -> None:
            def get(fs: Any, native: str) -> None:
                data = fs.cat_file(native, start=offset, end=offset + len(buffer))
                if len(data) != len(buffer):
                    raise ConnectionError if fs.info(native)["size"] == size else FileNotFoundError
                buffer[:] = data

            self.request(path, get)

        if (size := self.stat(path).size) is None:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        return nullcontext(RangeReader(size, fetch, cached=not once))

    @contextmanager
    def create(self, path: str, size: int | None = None) -> Iterator[Writer]:
        directory, name = self.split(path)
        target = self.join(directory, temporary_name(name)) if self._needs_temporary_name(path, size) else path
        upload = _Upload(self, target)
        try:
            yield upload
            upload.finish()
            if target != path:
                self._publish(target, path, upload.size)
        except BaseException:
            with suppress(OSError):
                upload.abort()
            with suppress(OSError):
                if target != path:
                    self.remove(target)
            raise

    def _needs_temporary_name(self, path: str, size: int | None) -> bool:
        return not self._has_buckets  # a bucket shows only whole objects

    def _write_options(self, fs: Any, native: str) -> dict[str, Any]:
        """Further arguments for the driver's `open` and `pipe_file`."""
        return {}

    def _publish(self, temporary: str, path: str, size: int) -> None:
        """Give a finished upload of `size` bytes its real name."""
        self.rename(temporary, path)

    def _drop_stream(self, stream: Any) -> None:
        """Give up an upload. Closing a driver's buffered file would publish it, and so would collecting it."""
        if isinstance(stream, fsspec.spec.AbstractBufferedFile):
            stream.closed = True
            stream.discard()
        else:
            stream.close()  # under its temporary name

    def create_exclusive(self, path: str, data: bytes) -> bool:
        try:
            self.request(path, lambda fs, native: self._put_if_absent(fs, native, data))
        except FileExistsError:
            with self.open(path) as reader:  # it is ours if an earlier attempt only lost its reply
                if not data or read_bytes(reader, 0, len(data) + 1) != data:
                    raise
            return True
        return False

    def _put_if_absent(self, fs: Any, native: str, data: bytes) -> None:
        if fs.exists(native):  # not every driver knows the mode
            raise FileExistsError
        fs.pipe_file(native, data, mode="create")

    def duplicate(self, source: str, target: str) -> None:
        """Copy through this process, since not every driver can copy, and some return before the copy is done."""
        with self.open(source, once=True) as reader, self.create(target, reader.size) as writer:
            for offset in range(0, reader.size, BLOCK_SIZE):
                writer.write_block(offset, memoryview(read_bytes(reader, offset, BLOCK_SIZE)))

    def rename(self, source: str, target: str) -> None:
        if self._has_buckets:
            self.duplicate(source, target)
        elif type(self.fs).mv is fsspec.AbstractFileSystem.mv:  # that one would expand brackets in the names
            self.request(source, lambda fs, native: fs.cp_file(native, self.native(target)))
        else:
            self.request(source, lambda fs, native: fs.mv(native, self.native(target)), repeatable=False)
            return
        self.remove(source)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.request(path, lambda fs, native: fs.rm_file(native))

    def can_remove(self, directory: str) -> bool:
        try:
            self.remove(self.join(directory, temporary_name("trial")))  # a store checks the right before the name
        except PermissionError:
            return False
        return True

    def make_dir(self, path: str) -> None:
        self._check_directory(path)
        if self._has_directories:  # elsewhere it would create a bucket
            self.request(path, lambda fs, native: fs.makedirs(native, exist_ok=True))

    def remove_dir(self, path: str) -> None:
        if self._has_directories and not self.entries(path):
            with suppress(FileNotFoundError):
                self.request(path, lambda fs, native: fs.rmdir(native))
        elif self._has_buckets and not self._is_bucket(path):  # drivers would remove the bucket itself
            try:
                self._remove_folder(path)
            except OSError as error:
                if is_transient(error):
                    raise
                # It is gone, or not empty, or the key has no right to folders. One that stays holds nothing of ours.
                logger.debug("did not remove the folder %s: %s", path, error)

    def _remove_folder(self, path: str) -> None:
        """Remove an empty folder, in a bucket where folders outlast their files."""

    def _is_bucket(self, path: str) -> bool:
        return self.request(path, lambda _, native: "/" not in native.strip("/"))

    def sync_dir(self, path: str) -> None:
        pass

    def remove_abandoned(self, directory: str) -> None:
        pass

    def free_space(self, directory: str, *, or_guess: bool = False) -> int | None:
        return None

    def seconds_of_outage(self) -> float:
        return self.retrier.seconds_of_outage()

    def lock(self, path: str) -> Lock | None:
        return None

    def _can_be_directory(self, path: str) -> bool:
        """Whether a URL can name a directory.

        False if the driver would list this path in one place and put the files below it in another.
        """
        if path != self._shown_as or not ("?" in self._url or "#" in self._url):
            return True
        if self._query and "=" not in self._query:  # it is no setting, so it may be all that tells two runs apart
            return False
        strip = fsspec.get_filesystem_class(self._scheme)._strip_protocol
        return bool(strip(_joined(self._with_login(path), "name")) == _joined(strip(self._url.rstrip("/")), "name"))

    def _check_directory(self, path: str) -> None:
        # Dropping the query instead would make `run?lr=1` and `run?lr=2` resume from each other.
        if not self._can_be_directory(path):
            raise ValueError(f"{path} cannot be used as a directory. {_ONLY_A_FILE}")

    @contextmanager
    def _explaining_query(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EINVAL) and not self._can_be_directory(path):
                error.strerror = f"{error.strerror}. {_ONLY_A_FILE}"
            raise

    def _check_bucket(self, path: str) -> None:
        """Raise if the bucket is missing, which drivers report like a missing file."""
        if self._has_buckets and not self._has_seen_bucket:
            try:
                self._ask_for_bucket(self.fs, self.native(path).partition("/")[0])
            except FileNotFoundError:
                raise OSError(errno.ENXIO, "no such bucket or container") from None
            except Exception as error:
                if "forbidden" not in str(error).lower() and "authoriz" not in str(error).lower():
                    raise
            self._has_seen_bucket = True  # or we may use its objects, and not ask about the bucket itself

    def _ask_for_bucket(self, fs: Any, bucket: str) -> None:
        """Raise FileNotFoundError if the bucket does not exist."""
        fs.info(bucket)


class RangeReader:
    """Reads an object in ranges through `fetch`, which raises FileNotFoundError if the object is gone."""

    threads = CONNECTIONS

    def __init__(
        self, size: int, fetch: Callable[[int, memoryview], None], *, cached: bool, start: bytes = b""
    ) -> None:
        def page(number: int) -> memoryview:
            buffer = memoryview(bytearray(min(PAGE_SIZE, size - number * PAGE_SIZE)))
            if number == 0 and len(start) == len(buffer):
                return memoryview(start)
            fetch(number * PAGE_SIZE, buffer)
            return buffer

        self.size = size
        self._fetch, self._page = fetch, lru_cache(_CACHED_PAGES)(page) if cached else None

    def read_into(self, offset: int, buffer: memoryview) -> int:
        buffer, done = buffer[: max(0, self.size - offset)], 0
        if buffer and (self._page is None or len(buffer) > PAGE_SIZE):
            self._fetch(offset, buffer)
            return len(buffer)
        while self._page and done < len(buffer):
            number, start = divmod(offset + done, PAGE_SIZE)
            piece = self._page(number)[start : start + len(buffer) - done]
            buffer[done : done + len(piece)] = piece
            done += len(piece)
        return done


class _Upload:
    """Uploads a small file in one request, and a large one as the driver's stream, which only the driver can retry."""

    threads = 1

    def __init__(self, storage: RemoteStorage, path: str) -> None:
        self._storage, self._path = storage, path
        self.size = 0
        self._whole = b""
        self._stream: Any = None

    def write_block(self, offset: int, data: memoryview) -> None:
        self.size = offset + len(data)
        if offset == 0 and len(data) < BLOCK_SIZE:
            self._whole = bytes(data)
            return
        if offset == 0:
            self._stream = self._start("open", "wb")
        self._storage.request(self._path, lambda *_: self._stream.write(bytes(data)), repeatable=False)

    def finish(self) -> None:
        if self._stream is None:
            self._start("pipe_file", self._whole)
        else:
            self._storage.request(self._path, lambda *_: self._stream.close(), repeatable=False)

    def abort(self) -> None:
        if self._stream is not None:
            self._storage.request(self._path, lambda *_: self._storage._drop_stream(self._stream), repeatable=False)

    def _start(self, method: str, argument: str | bytes) -> Any:
        def call(fs: Any, native: str) -> Any:
            return getattr(fs, method)(native, argument, **self._storage._write_options(fs, native))

        return self._storage.request(self._path, call)


def _login_for_driver(url: Url, driver: Any) -> tuple[str, dict[str, str]]:
    """The login to leave in the URL, and storage options for the rest. Drivers cut a password at a '/', '?' or '#'."""
    if not any(delimiter in url.password for delimiter in ("/", "?", "#", "[", "]", "::")):
        return url.login, {}
    if url.scheme in WEB_SCHEMES:
        return f"{url.name}:{quote(url.password, safe='%')}@", {}
    if driver._get_kwargs_from_urls(f"{url.start}name:word@host/path").get("password") == "word":
        return f"{url.name}@", {"password": url.password}  # these drivers decode no '%2F'
    return url.login, {}


def _joined(directory: str, name: str) -> str:
    return directory + name if directory.endswith("/") else f"{directory}/{name}"


def _entry(info: dict[str, Any]) -> Entry:
    is_dir = info["type"] == "directory"
    return Entry(None if is_dir else info["size"], is_dir)
