"""Packs the list of groups and their texts into the page.

Both are JSON, deflated and in base64. The list is in columns, and is unpacked as the page opens.
Texts are in shards, one group to a line, and a shard is unpacked only when it is needed.
"""

import base64
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec

from connectors.analysis.report.entry import Entry
from connectors.analysis.report.groups import Groups, Texts, page_json
from connectors.analysis.report.series import step_order
from connectors.analysis.report.tally import Outcomes
from connectors.analysis.waste import Waste
from stream.record.eid import canonical

T = TypeVar("T", bound=Hashable)

DATA_BYTES = 42_000_000  # scripts and charts take about 6 MB more
_SHARD_BYTES = 500_000


class Embedded(NamedTuple):
    listing: str
    shards: list[str]
    listed: int
    selected: int
    with_texts: int
    reasons: set[str]


def embed(groups: Groups, waste: Waste) -> Embedded:
    by_rank = groups.listed.by_rank()
    entries = sorted(by_rank, key=_order)
    columns = _columns(entries, groups, waste)
    listing = _pack(page_json(columns))
    numbers = {entry: number for number, entry in enumerate(entries)}
    parts = defaultdict(list)
    for texts in groups.texts.by_rank():
        parts[texts.entry].append(texts)
    lines = ((numbers[entry], _line(parts[entry])) for entry in by_rank if entry in parts)
    room, shards, with_texts = DATA_BYTES - len(listing), [], 0
    for members, shard in _shards(lines):
        # The numbers stand outside, so that a group is found without unpacking anything.
        packed = f"{','.join(map(str, members))};{_pack(shard)}"
        if len(packed) <= room:
            shards.append(packed)
            room, with_texts = room - len(packed), with_texts + len(members)
        elif room < _SHARD_BYTES:
            break
    selected = sum(entry.is_selected for entry in entries)
    reasons = {code for fates in columns["fates"]["values"] for code, _ in fates}
    return Embedded(listing, shards, len(entries), selected, with_texts, reasons)


def _columns(entries: list[Entry], groups: Groups, waste: Waste) -> dict[str, Any]:
    outcomes = Outcomes(waste)
    prompts = _coded((entry.prompt, entry.preview) for entry in entries)
    prompts["values"] = [(known is not None, preview) for known, preview in prompts["values"]]

    def fates(entry: Entry) -> tuple[tuple[str, int], ...]:
        refused = groups.refused.get((str(entry.step), entry.task))
        return tuple(sorted((*entry.fates, *(refused.items() if refused else ()))))

    def name(entry: Entry) -> str | bool:
        """False if it is the task's id, and True if it is the prompt."""
        if entry.task_name == entry.task:
            return False
        return True if entry.task_name == entry.preview else entry.task_name

    in_tokens = waste.main.unit == "tokens"
    return {
        "step": _coded(str(each.step) for each in entries),
        "task": _coded((each.task, name(each)) for each in entries),
        "env": _coded(each.env for each in entries),
        "prompt": prompts,
        "outcome": _coded(
            outcomes.of(each.step, each.kind, each.rewards[0] if each.rewards else None)
            for each in entries
        ),
        "fates": _coded(map(fates, entries)),
        "rewards": _coded(tuple(_rounded(r, 4) for r in each.rewards) for each in entries),
        "mean": [each.mean and _rounded(each.mean, 6) for each in entries],
        "episodes": [each.kind.episodes for each in entries],
        "scored": [each.scored for each in entries],
        "atHighest": [
            each.at_best if outcomes.highest(each.step) in each.rewards else 0 for each in entries
        ],
        "judged": [each.judged for each in entries],
        "correct": [each.correct for each in entries],
        "length": [each.tokens if in_tokens else each.characters for each in entries],
        "longest": [each.longest for each in entries],
        "truncated": [each.truncated_rows for each in entries],
    }


def _order(entry: Entry) -> tuple[Any, ...]:
    task = canonical(entry.task)
    return step_order(entry.step), isinstance(task, str), task


def _coded(column: Iterable[T]) -> dict[str, Any]:
    """Each distinct value once, and its number for each group."""
    numbers: dict[T, int] = {}
    codes = [numbers.setdefault(value, len(numbers)) for value in column]
    return {"values": list(numbers), "codes": codes}


def _rounded(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}") if abs(number) < 1e300 else number


def _line(parts: list[Texts]) -> bytes:
    pairs = (b"[%b,%b]" % (part.json, _figures_json(part)) for part in parts)
    return b"[%b]" % b",".join(pairs)


def _figures_json(part: Texts) -> bytes:
    try:
        return msgspec.json.encode(part.rows)
    except UnicodeEncodeError:  # a lone surrogate, which only the slower encoder can escape
        return page_json([msgspec.structs.astuple(row) for row in part.rows])


def _shards(lines: Iterable[tuple[int, bytes]]) -> Iterator[tuple[list[int], bytes]]:
    members: list[int] = []
    shard = bytearray()
    for number, line in lines:
        members.append(number)
        shard += line + b"\n"
        if len(shard) >= _SHARD_BYTES:
            yield members, bytes(shard)
            members, shard = [], bytearray()
    if members:
        yield members, bytes(shard)


def _pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()
