"""CSV, with commas, semicolons, tabs or bars. Cells stay text, which the fields then read."""

import csv
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from connectors.decoding import malformed
from connectors.dumps import names
from connectors.dumps.formats import SIGNATURE_COLUMNS
from connectors.files.framing import Frame, Framer
from stream import ConnectorError, FormatError
from stream.record.codec import parse_json

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_KNOWN = frozenset(
    {*names.TASK_IDS, *names.BROAD_TASKS, *names.WEAK_TASKS, *names.PROMPTS, *names.RESPONSES}
).union(*names.REWARDS, names.STEPS, names.RUNS)
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?")


def find_header(head: bytes) -> tuple[int, str, bool] | None:
    """Its line from 1, its delimiter, and whether any of its names is an everyday one."""
    best, found = (0, 1), None
    for number, line in enumerate(head.splitlines()[:_LINES_ABOVE_HEADER], 1):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = _cells(line.decode(errors="replace"), delimiter)
                known = len(_KNOWN.intersection(map(names.everyday, cells)))
                if (rank := (min(known, 1), sum(map(bool, cells)))) > best and rank[1] > 1:
                    best, found = rank, (number, delimiter, known > 0)
        if best[0]:
            break
    return found


class DelimitedFramer(Framer):
    """A record ends with the first line that leaves no quote open."""

    def __init__(self, limit: int, name: str, header_line: int, delimiter: str) -> None:
        super().__init__(limit)
        self._name, self._header_line, self._delimiter = name, header_line, delimiter
        self._names: list[str] = []
        self._header: list[str] = []
        self._first_line = 1
        self._is_quoted = False
        csv.field_size_limit(max(csv.field_size_limit(), min(limit, 2**31 - 1)))

    def feed(self, block: bytes) -> list[Frame]:
        frames = []
        if self._splits_a_crlf(block):
            self._hold(b"\n" if self._is_quoted else b"")
            block = block[1:]
        for line in block.splitlines(keepends=True):
            self._hold(line)
            self._is_quoted ^= line.count(b'"') % 2 == 1
            if line.endswith((b"\n", b"\r")):
                if self._is_quoted and self._line == self._first_line:
                    self._is_quoted = self._line >= self._header_line and self._opens_a_quote()
                self._line += 1
                if not self._is_quoted:
                    frames += self.finish()
        return frames

    def finish(self) -> list[Frame]:
        frames, self._first_line = self._release(self._first_line), self._line
        return [read for frame in frames if (read := self._read(frame))]

    def _opens_a_quote(self) -> bool:
        """As an inch sign inside a cell does not."""
        try:
            _cells(b"".join(self._parts).decode(errors="replace"), self._delimiter)
        except csv.Error:
            return True
        return False

    def _read(self, frame: Frame) -> Frame | None:
        data = frame.data
        if frame.size > self._limit or not isinstance(data, bytes):
            return frame
        try:
            text = data.decode("utf-8-sig")  # `cat` leaves byte-order marks in the middle
            if not text.strip(f'{_DELIMITERS}" \r\n') or (
                not self._header and text.lower().startswith("sep=")
            ):
                return None
            if (frame.line or 0) < self._header_line:
                raise FormatError("it stands above the header")
            cells = _cells(text, self._delimiter)
            if not self._header:
                self._header, self._names = cells, self._column_names(cells)
            if cells == self._header:
                return None
            if len(cells) < self._width or any(cells[len(self._names) :]):
                raise FormatError(f"it has {len(cells)} cells, and the header {len(self._names)}")
        except (UnicodeDecodeError, csv.Error, FormatError) as error:
            cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else error
            if frame.line == self._header_line:
                raise ConnectorError(f"cannot read the header of {self._name}: {cause}") from None
            return Frame(frame.line, malformed(f"invalid CSV: {cause}", data), frame.size)
        pairs = zip(self._names, cells, strict=False)
        return Frame(frame.line, {name: self._value(c) for name, c in pairs if name}, frame.size)

    @property
    def _width(self) -> int:
        """Without the unnamed columns at the end, which a spreadsheet may add."""
        return max(index for index, name in enumerate(self._names, 1) if name)

    def _column_names(self, cells: list[str]) -> list[str]:
        found = [cell.strip() for cell in cells]
        found = [name.lower() if name.lower() in SIGNATURE_COLUMNS else name for name in found]
        for name, times in Counter(filter(None, found)).items():
            if times > 1:
                raise FormatError(f"it names {name!r:.40} twice")
        return found

    def _value(self, cell: str) -> Any:
        if self._delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell):
            return cell.replace(",", ".")
        if cell.startswith('[{"'):
            with suppress(FormatError):
                if names.is_chat(chat := parse_json(cell.encode())):
                    return chat
        return cell or None


def _cells(text: str, delimiter: str) -> list[str]:
    return next(csv.reader([text], delimiter=delimiter, strict=True, skipinitialspace=True), [])
