"""Keeps on disk what a broker has sent beyond the room of a source's inbox."""

import os
import tempfile
import weakref


class _TemporaryFile:
    """The file closes, and so frees its space, when nothing refers to this object any more."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class BytesOnDisk:
    """Stands in for bytes: `len` gives their length, and `bytes` reads them back, on any thread."""

    __slots__ = ("_home", "_length", "_start")

    def __init__(self, home: _TemporaryFile, data: bytes) -> None:
        self._home, self._start, self._length = home, home.file.tell(), len(data)
        home.file.write(data)
        home.file.flush()

    def __len__(self) -> int:
        return self._length

    def __bytes__(self) -> bytes:
        return os.pread(self._home.file.fileno(), self._length, self._start)


class Overflow:
    """For a protocol that cannot stop what is already on its way. A file exists only while it holds something."""

    def __init__(self) -> None:
        self._current: weakref.ref[_TemporaryFile] | None = None

    def store(self, data: bytes) -> BytesOnDisk:
        """One thread calls this. Raises OSError."""
        home = (self._current and self._current()) or _TemporaryFile()
        self._current = weakref.ref(home)
        return BytesOnDisk(home, data)
