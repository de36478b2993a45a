"""Infers the `--map` of a sample whose rows are already reached."""

from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from operator import itemgetter

from connectors.dumps import names
from connectors.dumps.identity import prompt_in_list, run_of, step_and_tasks, turn_of
from connectors.dumps.sample import MOST_CANDIDATES, Column, Grouping, Sample
from stream import FormatError
from stream.record.columns import as_score
from stream.record.fields import FLAT_FIELDS, from_fields
from stream.record.score import checked_size

Columns = dict[str, str]

_ROWS_TRIED = 16
_WORD_TIER = len(names.REWARDS)
# These would make rows siblings, turns or duplicates, so they are taken only when chosen.
_IDENTITY = frozenset({"eid", "batch", "run", "suffix", "done"})


def rewards_of(sample: Sample) -> list[Column]:
    """The likeliest of the rows' own columns. More than one is a doubt."""
    ranked = [(rank, column) for column in sample.columns if (rank := _reward_rank(column))]
    for _, equals in groupby(sorted(ranked, key=itemgetter(0)), itemgetter(0)):
        fitting = (column for _, column in equals if column.is_own and column.holds_scores)
        distinct: dict[str, Column] = {}
        for column in islice(fitting, MOST_CANDIDATES):
            numbers = map(as_score, column.values)
            spelled = [str(n + 0 if isinstance(n, bool) else n).removesuffix(".0") for n in numbers]
            distinct.setdefault(repr(spelled), column)
        if distinct:
            return list(distinct.values())
    return []


def mappings(
    sample: Sample,
    rewards: list[Column],
    given: Mapping[str, str],
    with_texts: bool,
    is_folder: bool,
) -> tuple[list[Columns], bool]:
    """The ways to read it, and whether its rows have siblings. `given` fields are left alone."""
    turn = turn_of(sample)
    step, tasks = step_and_tasks(sample, turn)
    if not tasks:
        return [], False
    steps, ways = [step] if step else [], []
    groups = Grouping(*steps, *tasks[0])
    if rewards and groups.has_siblings and _tier(rewards[0].name) == _WORD_TIER:
        # With so weak a name, a column that siblings always share is rather the task's.
        varied = (len(Grouping(*steps, *tasks[0], each)) > len(groups) for each in rewards)
        if rewards[0].name not in names.TOTALS and not any(varied):
            return [], False
    split = sample.column("split") if is_folder else None  # each may be a file of its own
    rest = (_texts(sample) if with_texts else {}) | dict(_extras(sample))
    for task in tasks:
        parts = [split, *task] if split and split.is_filled and split not in task else task
        way = {"batch": step.path} if step else {}
        way["task"] = "+".join(part.path for part in parts)
        if run := run_of(sample, [*steps, *task], turn):
            way["run"] = run.path
        if turn and (run or "run" in given):
            way |= {"step": turn.path, "done": "done"}
        for reward in [{"reward": each.rule} for each in rewards] or [{}]:
            whole = {k: v for k, v in (way | reward | rest).items() if k not in given}
            ways.append(whole | _set_aside(sample, {**whole, **given}))
    return ways, groups.has_siblings


def even_splitters(sample: Sample, way: Mapping[str, str]) -> list[str]:
    """Unused columns that cut every group into like parts, as a checkpoint or an image would."""
    used = {path for rule in way.values() for path in rule.removesuffix("?").split("+")}
    keys = f"{way.get('batch', '')}+{way.get('task', '')}".split("+")
    group = [column for key in keys if (column := sample.at(key))]
    if not group or "step" in way:
        return []
    found, groups = [], Grouping(*group)
    for column in sample.columns:
        is_free = not column.depth and column.path not in used and column.path[:1] != "@"
        if is_free and column.name not in names.RESPONSES and not names.may_be_reward(column.name):
            sizes = list(Grouping(*group, column).sizes.values())
            is_even = len(set(sizes)) == 1 < sizes[0] and len(sizes) >= max(2 * len(groups), 3)
            found += [column.path] if is_even else []
    return found


def _reward_rank(column: Column) -> tuple[bool, int, int] | None:
    name, depth = column.name, column.depth
    if depth and name in names.TOTALS and _tier(outer := names.everyday(column.keys[-2])) < 2:
        name, depth = outer, depth - 1
    if (tier := _tier(name)) == _WORD_TIER:
        words = set(names.everyday(column.path).split("_"))
        if words.isdisjoint(names.REWARD_WORDS) or not words.isdisjoint(names.SUMMARY_WORDS):
            return None
    return tier == _WORD_TIER, depth, tier


def _tier(name: str) -> int:
    return next((tier for tier, known in enumerate(names.REWARDS) if name in known), _WORD_TIER)


def _texts(sample: Sample) -> Columns:
    found = {}
    for field, known in (("prompt_text", names.PROMPTS), ("response_text", names.RESPONSES)):
        longer = [c for c in sample.columns if not c.depth and c.name.split("_")[-1] in known[1:4]]
        if texts := [each for each in (*sample.named(known, depth=1), *longer) if each.holds_text]:
            found[field] = texts[0].rule
    chats = [each for each in sample.columns if each.depth <= 1 and each.holds(names.is_chat)]
    replies = [each for each in chats if any(map(names.has_reply, each.given))]
    whole = [each for each in replies if not names.has_reply(each.given[0][:1])]
    if parts := whole[:1] or [*[each for each in chats if each not in replies][:1], *replies[:1]]:
        found["messages"] = "+".join(part.rule for part in parts)
    elif not found and (first := prompt_in_list(sample)):
        holder = first[0].path.removesuffix(".0")
        found = {"prompt_text": first[0].rule, "response_text": f"{holder}.-1"}
    return found


def _extras(sample: Sample) -> Iterator[tuple[str, str]]:
    for column in sample.named(names.REWARDS[-1], depth=0):
        if column.is_own and column.holds(lambda value: as_score(value) in (0, 1)):
            yield "metrics.accuracy", column.rule
            break
    for column in sample.named(names.RESPONSE_LENGTHS, depth=2):
        if column.is_own and column.holds_counts:
            yield "info.response_length", column.rule
            break
    for column in sample.named(names.TRUNCATIONS, depth=1):
        if column.holds(lambda value: isinstance(value, (str, bool))):
            yield "truncate_status", column.rule
            break
    for column in sample.named(names.MASKS, depth=0) if sample.column("tokens") else ():
        if _can_be_read(sample, {"tokens": "tokens", "action_mask": column.rule}):
            yield from {"tokens": "tokens", "action_mask": column.rule}.items()
            break


def _set_aside(sample: Sample, chosen: Columns) -> Columns:
    """A column may have a field's name and another meaning, as `tokens` has for a count."""
    aside: Columns = {}
    taken: Columns = {
        field: chosen[field] for field in ("tokens", "action_mask") if field in chosen
    }
    used = {rule.removesuffix("?") for rule in chosen.values()}
    for column in sample.columns:
        field = column.path.strip().lower()
        if field in FLAT_FIELDS and field not in chosen and column.path not in used:
            is_turn = field == "step" and "batch" in chosen
            trial = taken | {field: column.rule}
            if field in _IDENTITY or is_turn or not _can_be_read(sample, trial):
                aside[f"info.{field}"] = column.rule
            elif field != "step":
                taken = trial
    return aside


def _can_be_read(sample: Sample, columns: Columns) -> bool:
    keys, failures = {rule.removesuffix("?") for rule in columns.values()}, 0
    rows = sample.rows[:_ROWS_TRIED]
    for row in rows:
        record = {key: value for key, value in row.record.items() if key in keys}
        try:
            checked_size(from_fields(record | {"task": 0}, columns, (0, "")))
        except FormatError:
            failures += 1
    return 2 * failures < len(rows)
