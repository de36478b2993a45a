"""One file's rows, whichever way it holds them."""

import codecs
import logging
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import TypeAlias

from connectors.dumps.formats import DUMPS, RECORDING
from connectors.dumps.reader import Reader
from connectors.dumps.rows import FileReader
from connectors.files import parquet
from connectors.files.delimited import DelimitedFramer, find_header
from connectors.files.framing import HEAD_BYTES, Framer, LineFramer, choose_framer, looks_like_json
from connectors.files.listing import PICKLE_NAME, TABLE_NAME
from connectors.files.paths import input_name
from connectors.files.raw import Blocks, unzipped
from connectors.files.recording import MAGIC, RecordingReader
from connectors.messages import check_message_columns
from stream import Chunk, ConnectorError, SourceContext

logger = logging.getLogger("rollstream.files")

# None stands for the present end of a file that is followed.
Chunks: TypeAlias = Generator[Chunk | None, None, None]

_OUTLINED_BYTES = 2 * 2**20  # outlines are small, so a chunk may come from more bytes
_EXPORT = (
    "which is never loaded, since that can run code: load it in the trainer's own environment, "
    "and write each rollout as a line of JSON, as examples/slime_export.py does for slime"
)
_NOT_JSON = {
    # The signature of a recording, after a change of line ends or of encoding.
    rb"\x89rollstream\r|(?:\xef\xbb\xbf)?(?:\xc2\x89|\xef\xbf\xbd)rollstream[\r\n]": (
        "is a recording that was copied as text, which spoils it: copy the original as binary"
    ),
    rb"\xff\xfe|\xfe\xff|[\[{]\x00.\x00|\x00[\[{]\x00": "is UTF-16: save it as UTF-8",
    rb"\x80[\x02-\x05]": f"is a pickle, {_EXPORT}",
    rb"PK\x03\x04": f"is a zip archive (unpack it) or a torch pickle, {_EXPORT}",
    rb"PAR1": "is Parquet, which cannot be piped or compressed: name the plain file",
    rb"ARROW1|\xff\xff\xff\xff": "is Arrow: export it as Parquet or JSON Lines",
    rb"(?:[\x81-\x8f]|\xde..)[\xa1-\xbf][a-z]": "is MessagePack: export it as JSON Lines",
    rb"\xfd7zXZ": "is compressed with xz: pipe it in through `xz -dc`",
    rb"BZh[1-9]1AY": "is compressed with bzip2: pipe it in through `bzip2 -dc`",
}


class Content:
    """`chunks` gives a chunk for each block, though it may end no record."""

    def __init__(self, blocks: Blocks, reader: Reader, context: SourceContext) -> None:
        self.blocks, self.chunks = blocks, self._read()
        self._path, self._name = blocks.path, input_name(blocks.path)
        self._reader, self._rows = reader, FileReader(reader, context, blocks.path)
        self._limit = context.settings.max_record_bytes

    def _read(self) -> Chunks:
        if PICKLE_NAME.fullmatch(self._path):  # the oldest pickles have no signature
            raise ConnectorError(f"{self._name} is a pickle, {_EXPORT}")
        try:
            with closing(self.blocks.read()) as blocks:
                yield from self._by_signature(unzipped(blocks, self._name))
        except OSError as error:
            raise ConnectorError(f"cannot read {self._name}: {error.strerror or error}") from None

    def _by_signature(self, blocks: Iterator[bytes | None]) -> Chunks:
        head = b""
        framer = None
        for block in blocks:
            if block is None:
                if b"\n" in head and (framer := self._table_framer(_without_bom(head))):
                    blocks = chain([None], blocks)
                    break
                yield None
                continue
            head += block
            if head.startswith(MAGIC):
                yield from self._recording(chain([head], blocks))
                return
            if head.startswith(parquet.MAGIC) and parquet.is_plain_file(self._path):
                yield from self._parquet()
                return
            for signature, advice in _NOT_JSON.items():
                if re.match(signature, head, re.DOTALL):
                    raise ConnectorError(f"{self._name} {advice}")
            is_enough = len(head) > 3 and not MAGIC.startswith(head)
            if is_enough and (framer := self._framer(_without_bom(head))):
                break
            yield Chunk(())
        head = _without_bom(head)
        framer = framer or self._framer(head, is_whole=True) or LineFramer(self._limit)
        yield from self._text(framer, chain([head], blocks))

    def _framer(self, head: bytes, is_whole: bool = False) -> Framer | None:
        """None if more is needed to tell."""
        is_enough = is_whole or len(head) >= HEAD_BYTES
        if TABLE_NAME.fullmatch(self._path) and not looks_like_json(head):
            framer = self._table_framer(head) if is_enough else None
            if is_enough and not framer and head.strip():
                raise ConnectorError(f"{self._name} has no header: put the columns' names first")
            return framer
        framer = choose_framer(head, self._limit)
        has_no_json = is_enough and not looks_like_json(head) and b'{"' not in head[:HEAD_BYTES]
        return (self._table_framer(head) if has_no_json else None) or framer

    def _table_framer(self, head: bytes) -> Framer | None:
        """Without the name of a table, only a header of everyday names makes one."""
        header = None if looks_like_json(head) else find_header(head[:HEAD_BYTES])
        if header and (header[2] or TABLE_NAME.fullmatch(self._path)):
            return DelimitedFramer(self._limit, self._name, *header[:2])
        return None

    def _text(self, framer: Framer, blocks: Iterable[bytes | None]) -> Chunks:
        for block in blocks:
            if block is not None and isinstance(framer, LineFramer):
                yield self._rows.read_lines(*framer.split(block))
                if self._rows.gives_outlines:
                    self.blocks.size = _OUTLINED_BYTES
            else:
                yield None if block is None else self._rows.read(framer.feed(block))
        if framer.in_array:
            logger.warning("%s is cut short: its array never closes", self._name)
        yield self._rows.read(framer.finish(), is_last=True)

    def _parquet(self) -> Chunks:
        self.blocks.offset = 0
        while self.blocks.follow and not parquet.is_whole(self._path):
            yield None
        size = os.stat(self._path).st_size
        for records, share in parquet.read(self._path, self._limit):
            self.blocks.offset = int(size * share)
            yield self._rows.read(records)
        self.blocks.offset = size
        yield self._rows.read([], is_last=True)

    def _recording(self, blocks: Iterable[bytes | None]) -> Chunks:
        reader = self._reader
        check_message_columns({"time": reader.time_column} if reader.time_column else None)
        if reader.asked in DUMPS:
            raise ConnectorError(f"{self._name} is a recording: leave out --format")
        reader.settle(RECORDING, self._name)
        reader.has_a_file_a_step = False
        recording = RecordingReader(self._name)
        for block in blocks:
            if block is None:
                yield None
                continue
            records = recording.feed(block)
            yield recording.to_chunk(records, reader.columns, self._limit)
            while records:
                records = recording.feed(b"")
                yield recording.to_chunk(records, reader.columns, self._limit)
        yield recording.to_chunk(recording.finish(), reader.columns, self._limit)


def _without_bom(head: bytes) -> bytes:
    return head.removeprefix(codecs.BOM_UTF8)
