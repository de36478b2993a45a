"""Warns of the signs that rows are being misread."""

import shlex
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from connectors.dumps import names
from connectors.dumps.description import Format, Record
from connectors.dumps.inference import as_flags, infer
from stream import Experience
from stream.record.columns import as_score, digest, how_to_map
from stream.record.eid import GroupKey, group_key

_STEPS = frozenset({*names.STEPS, "rollout_id"})
_REMEMBERED_GROUPS = 32_768


def first_row_doubts(
    record: Record, row: Experience, columns: Mapping[str, str], awaits_scores: bool
) -> dict[str, str]:
    """By subject, for a file in no trainer's format."""
    doubts, named = {}, {str(key).strip().lower() for key in (*record, *columns)}
    if row.done and row.info and named.isdisjoint({"reward", "eid", "info"}) and not awaits_scores:
        fix = how_to_map(record, "reward")
        if ways := infer([record], columns, with_texts=False, is_folder=False):
            likely = {k: v for k, v in ways[0].columns.items() if k in ("rows", "reward")}
            fix += f"; try {shlex.join(as_flags(likely))}"
        doubts["reward"] = f"it has no `reward`{fix}"
    is_guessed = "batch" in columns and "step" not in columns
    if row.eid.step and is_guessed and named.isdisjoint({"done", "eid"}):
        doubts["step"] = (
            "beside a batch, `step` is read as the turn of an episode: "
            "if it is the training step, use --map batch=step"
        )
    return doubts


class Watch:
    """The columns of one file that siblings should share, or that should be empty."""

    def __init__(
        self,
        record: Record,
        row: Experience,
        dump: Format | None,
        file_name: str | None,
        inferred: Mapping[str, str],
    ) -> None:
        """`file_name` is given if no column tells one file's steps from another's."""
        self._file_name, self._by_turn = file_name, dump is None
        self._shared = [n for n in row.info if names.everyday(n) in {*_STEPS, *names.ENVIRONMENTS}]
        if "batch" in inferred:  # so `step`, beside it, is something else
            self._shared = [name for name in self._shared if name != "step"]
        if "task" in inferred:  # an id that the sample spoke against
            self._shared += [n for n in row.info if names.everyday(n) in names.TASK_IDS]
        self._endings: set[bool] | None = set() if "info.done" in inferred else None
        if dump:
            self._shared = [name for name in self._shared if name != "data_source"]  # in its task
            self._prompts, self.errors = ["prompt"] if dump.has_one_prompt else [], []
        else:
            known = set(names.PROMPTS) - {"prompt_text"}
            self._prompts = [name for name in record if names.everyday(name) in known]
            self.errors = [name for name in record if names.everyday(name) in names.ERRORS]
        self.has_traits = bool(file_name or self._shared or self._prompts or "task" in inferred)

    def has_unread_turns(self, row: Experience) -> bool:
        if self._endings is not None:
            self._endings.add(as_score(row.info.get("done")) is False)
        return len(self._endings or ()) > 1

    def wording(self, record: Record, row: Experience) -> Any:
        """What its task is told by."""
        return row.eid.task if self._by_turn else record.get("prompt")

    def traits(self, record: Record, row: Experience) -> dict[tuple[str, str], str]:
        traits = {("info", n): str(row.info[n])[:200] for n in self._shared if n in row.info}
        if self._file_name:
            traits["file", ""] = self._file_name
        if not (self._by_turn and row.eid.step):
            traits |= {("prompt", n): digest(record[n]) for n in self._prompts if n in record}
        return traits


class MixedGroups:
    """Notices one id on rows that are probably not siblings, and two on rows that probably are."""

    def __init__(self, format: str | None, task_column: str) -> None:
        self._flag = f"--format {format} --map" if format else "--map"
        self._task_column = task_column
        self._wordings: dict[int, int] = {}  # hashes, without and with spaces
        self._groups: OrderedDict[GroupKey, Mapping[tuple[str, str], Any]] = OrderedDict()

    def check(
        self, row: Experience, traits: Mapping[tuple[str, str], Any], wording: Any
    ) -> str | None:
        """A warning, if an earlier row of the group had other `traits`."""
        earlier = self._groups.setdefault(group_key(row.eid), traits)
        if earlier is traits and isinstance(wording, str):
            if len(self._wordings) > _REMEMBERED_GROUPS:
                self._wordings.clear()
            spelling = hash(wording)
            if self._wordings.setdefault(hash("".join(wording.split())), spelling) != spelling:
                return f"task {wording!r:.60} differs from another only in spaces, and counts apart"
        if len(self._groups) > _REMEMBERED_GROUPS:
            self._groups.popitem(last=False)
        for trait, value in traits.items() if earlier != traits else ():
            if earlier.get(trait, value) != value:
                return f"task {row.eid.task!r:.40} {self._advice(*trait)}"
        return None

    def _advice(self, kind: str, name: str) -> str:
        merged = "and its rows are taken for one group"
        if kind == "file":
            fix = "if each file is a step, add --map batch=@step or --map batch=@file"
            return f"is in an earlier file too, {merged}: {fix}"
        if kind == "prompt":
            fix = f"check --group-size, or part them with {self._flag} task={name}"
            return f"comes with more than one {name}, {merged}: {fix}"
        is_step = names.everyday(name) in _STEPS
        pair = f"batch={name}" if is_step else f"task={name}+{self._task_column}"
        return f"comes with more than one {name!r}, {merged}: to part them, use {self._flag} {pair}"
