"""The log on disk between the server and the reader.

1. One thread writes. It takes all the requests that wait, and syncs once for them all.
2. Only what has been synced is acknowledged, or read.
3. At its limit it trims, oldest first, what has been read and no position needs. If that makes no
   room, it refuses the request.
4. Its clock stands still while it is down or refuses, so that this costs no group its deadline.
"""

import fcntl
import logging
import os
import sys
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from connectors.files.recording import Recorded
from connectors.http.body import RefusalError, disk_refusal, stopping
from connectors.http.segments import HEADER, RECORD_OVERHEAD, Segment, encode_blocks
from stream import Clock, ConnectorError
from stream.monitor import Monitor

logger = logging.getLogger("rollstream.http")

_SEGMENT_BYTES = 64 * 2**20
_FRESH_BYTES = 16 * 2**20
_BEHIND = "the spool is full, since its reader is behind"
_PINNED = (
    "the spool is full of rows that the trainer's positions need: "
    "save a position more often, or raise max_bytes"
)


Outcome: TypeAlias = int | RefusalError  # of a request: its first offset, or why it has none


class Append(NamedTuple):
    requests: Sequence[Sequence[bytes]]
    done: Callable[[list[Outcome]], None]  # on the writer's thread


class Block(NamedTuple):
    records: list[Recorded]
    size: int
    segment: Segment
    end_byte: int


def stored_size(values: Sequence[bytes]) -> int:
    """At most, since what does not compress grows a little."""
    size = sum(map(len, values)) + RECORD_OVERHEAD * len(values)
    return size + size // 128 + 2 * len(HEADER) + 64


class Spool(Monitor):
    """`end` is the next offset. The reader sets `read_to`, and a trainer what it `retained`."""

    def __init__(self, folder: Path, limit: int, clock: Clock) -> None:
        super().__init__()
        self.folder, self.limit, self._clock = folder, limit, clock
        self.segments: list[Segment] = []
        self.end = self.read_to = 0
        self.retained: tuple[int, list[int]] | None = None  # an offset, and some rows before it
        self.has_ended = False
        self.failure: ConnectorError | None = None
        self._waiting: list[Append] = []
        self._fresh: deque[Block] = deque()  # so that a reader that keeps up needs no disk
        self._fresh_bytes = 0
        self._is_closed = False
        self._time, self._ticked = time.time(), clock.now()
        self.refused_at: float | None = None  # unless a write has succeeded since
        self._disk_error: OSError | None = None  # of the server's, for the writer to act on
        self._warned: set[str] = set()
        self._lock_file = self._file = -1

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    def open(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock_file = os.open(self.folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConnectorError(
                f"another run is using the spool {self.folder}: stop it, or name another folder"
            ) from None
        self.segments = Segment.all_in(self.folder) or [Segment.create(self.folder, 0)]
        self._recover(self.segments[-1])
        self._file = os.open(self.segments[-1].path, os.O_WRONLY)

    def find(self, offsets: list[int]) -> list[Recorded]:
        """The records at these sorted offsets that are still there."""
        ends, wanted = [*(each.first for each in self.segments[1:]), self.end], set(offsets)
        return [
            record
            for segment, end in zip(self.segments, ends, strict=True)
            if bisect_left(offsets, segment.first) < bisect_left(offsets, end)
            for record, _ in segment.records()
            if record.offset in wanted
        ]

    def has_news(self, refused_at: float | None) -> bool:
        return self.read_to < self.end or self.has_ended or self.refused_at != refused_at

    def take_fresh(self) -> Block | None:
        """The block that begins at `read_to`, if it is still in memory."""
        with self._lock:
            while self._fresh and self._fresh[0].records[0].offset <= self.read_to:
                if (block := self._forget_one()).records[0].offset == self.read_to:
                    return block
        return None

    def release(self) -> None:
        for descriptor in (self._file, self._lock_file):
            if descriptor >= 0:
                os.close(descriptor)
        self._file = self._lock_file = -1

    def append(self, request: Append) -> None:
        with self._lock:
            if self._is_closed:
                request.done([stopping()] * len(request.requests))
                return
            self._waiting.append(request)
            if len(self._waiting) == 1:
                self._wake()

    def disk_failed(self, error: OSError) -> None:
        self._disk_error = error
        self.append(Append([], lambda _: None))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._wake()

    def keep_writing(self) -> None:
        """Until it is closed, and all that came before is answered."""
        try:
            while self._waiting or not self._is_closed:
                self.wait_blocking(lambda: bool(self._waiting) or self._is_closed)
                with self._lock:
                    waiting, self._waiting = self._waiting, []
                outcomes = iter(self._write([each for some in waiting for each in some.requests]))
                for requests, done in waiting:
                    done([next(outcomes) for _ in requests])
        except Exception as error:
            self.failure = ConnectorError(f"cannot write the spool {self.folder}: {error}")
        with self._lock:
            self._is_closed = self.has_ended = True
            self._wake()

    def _write(self, requests: list[Sequence[bytes]]) -> list[Outcome]:
        now = self._clock.now()
        self._time += now - self._ticked if self.refused_at is None else 0
        self._ticked, stamp = now, int(self._time * 1000)
        if failure := self._disk_error:
            self._disk_error = None
            self._free_the_disk(failure)
        outcomes: list[Outcome] = []
        records: list[Recorded] = []
        try:
            size, room = 0, self.limit - self.size
            for values in requests:
                if size + (more := stored_size(values)) <= room or self._make_room(size + more):
                    outcomes.append(first := self.end + len(records))
                    records += [
                        Recorded(0, at, stamp, None, v, ()) for at, v in enumerate(values, first)
                    ]
                    size += more
                else:
                    cause = _BEHIND if self.read_to < self.end else _PINNED
                    outcomes.append(self._refuse(RefusalError(429, cause, is_passing=True)))
            if records:
                self._commit(records)
        except OSError as error:
            os.ftruncate(self._file, self.segments[-1].size)
            return [self._free_the_disk(error)] * len(requests)
        return outcomes

    def _free_the_disk(self, error: OSError) -> RefusalError:
        """It may be smaller than the limit."""
        try:
            self._trim_one()
        except OSError:  # there is no room even for a new segment
            floor, needed = self._needed()
            last = self.segments[-1]
            if last.first < self.end <= floor and not (needed and needed[-1] >= last.first):
                with suppress(OSError):
                    self.segments = [*self.segments[:-1], last.emptied(self.end)]
        return self._refuse(disk_refusal(error))

    def _commit(self, records: list[Recorded]) -> None:
        if self.segments[-1].size >= min(_SEGMENT_BYTES, self.limit // 8):
            self._roll()
        segment, blocks = self.segments[-1], []
        at = segment.size
        for held, encoded in encode_blocks(records):
            data = memoryview(encoded)
            while data:
                written = os.pwrite(self._file, data, at)
                data, at = data[written:], at + written
            blocks.append(Block(held, stored_size([r.value or b"" for r in held]), segment, at))
        os.fsync(self._file)
        with self._lock:
            segment.size, self.end, self.refused_at = at, self.end + len(records), None
            self._fresh += blocks
            self._fresh_bytes += sum(block.size for block in blocks)
            while self._fresh_bytes > _FRESH_BYTES:
                self._forget_one()
            self._wake()
        if sys.platform == "linux" and self._fresh_bytes < _FRESH_BYTES * 3 // 4:
            # The reader keeps up, so the next write may as well have these cached pages.
            with suppress(OSError):  # the rows have been taken
                os.posix_fadvise(self._file, 0, 0, os.POSIX_FADV_DONTNEED)

    def _forget_one(self) -> Block:
        self._fresh_bytes -= self._fresh[0].size
        return self._fresh.popleft()

    def _roll(self) -> None:
        segment = Segment.create(self.folder, self.end)
        earlier, self._file = self._file, os.open(segment.path, os.O_WRONLY)
        os.close(earlier)
        self.segments = [*self.segments, segment]

    def _make_room(self, size: int) -> bool:
        while self.size + size > self.limit:
            if not self._trim_one():
                return False
        return True

    def _trim_one(self) -> bool:
        """A segment goes, or shrinks to those rows of open groups that a position needs."""
        floor, needed = self._needed()
        for segment, following in zip(self.segments, self.segments[1:], strict=False):
            if following.first > floor:
                return False
            kept = needed[bisect_left(needed, segment.first) : bisect_left(needed, following.first)]
            if not kept:
                self.segments = [each for each in self.segments if each is not segment]
                segment.path.unlink()
                return True
            if len(kept) != segment.kept:
                segment.cut_down_to(set(kept))
                segment.kept = len(kept)
                return True
        if can_roll := self.segments[-1].first < self.end <= floor:
            self._roll()
        return can_roll

    def _needed(self) -> tuple[int, list[int]]:
        """The rows from an offset on, and some before it."""
        floor, needed = self.retained or (self.read_to, [])
        return min(floor, self.read_to), needed

    def _refuse(self, refusal: RefusalError) -> RefusalError:
        with self._lock:
            self.refused_at = self._clock.now()
            self._wake()
        if (cause := str(refusal)) not in self._warned:
            self._warned.add(cause)
            logger.warning("generators must wait: %s", cause)
        return refusal

    def _recover(self, last: Segment) -> None:
        """What follows the last whole block was never synced, and so never acknowledged."""
        self.end, whole = last.first, len(HEADER)
        for segment in self.segments[-2:] if last.size <= whole else [last]:
            for record, block_end in segment.records():
                self._time = record.timestamp / 1000
                if segment is last:
                    self.end, whole = record.offset + 1, block_end
        if last.size > whole:
            logger.warning("cut a torn tail of %d bytes off %s", last.size - whole, last.path)
        if self.end == last.first:
            Segment.create(self.folder, last.first)
        os.truncate(last.path, whole)
        last.size = whole
        # A killed writer may have left whole blocks unsynced, and they are about to be read.
        with open(last.path, "rb") as file:
            os.fsync(file.fileno())
