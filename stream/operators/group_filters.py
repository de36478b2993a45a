"""Filters that keep or drop a group whole."""

import math
import warnings

from stream.errors import SettingsError
from stream.metrics.keys import as_number
from stream.metrics.rollouts import valid_rewards
from stream.operators.base import BuiltinOperator
from stream.operators.checks import masked_setting, number_setting
from stream.operators.rewards import spread_of
from stream.operators.table import Table
from stream.record.episodes import trainable_finals
from stream.record.experience import Experience


class RewardSTDFilter(BuiltinOperator):
    """Keeps groups of two or more whose rewards have a population std above `threshold`.

    Only valid rewards count. `masked="exclude"` also leaves out episodes with no trainable token.
    """

    name = "reward_std_filter"
    _counters = ("operator_filtered_count",)

    masked = "include"  # an instance holds it only if it differs

    def __init__(self, threshold: float = 0.0, *, masked: str = "include") -> None:
        self.threshold = number_setting("threshold", threshold)
        if (masked := masked_setting(masked)) != self.masked:
            self.masked = masked

    def _judge(self, table: Table) -> None:
        if self.masked == "include":
            spreads = table.spreads()
        else:
            spreads = [spread_of(valid_rewards(trainable_finals(rows))) for rows in table.groups]
        means = [spread.mean if spread.count > 1 else None for spread in spreads]
        stds = [spread.std(ddof=0) if spread.count > 1 else None for spread in spreads]
        table.observe("origin_group_advantages/reward_mean", means)
        table.observe("origin_group_advantages/reward_std", stds)
        is_flat = [std is None or std <= self.threshold for std in stds]
        table.drop_groups(is_flat, "operator_filtered_count")


class GroupRewardFilter(BuiltinOperator):
    """Keeps groups whose mean reward is at least `low` and at most `high`."""

    name = "group_reward_filter"
    _counters = ("filtered_count", "dropped_too_low", "dropped_too_high")

    def __init__(self, low: float = -math.inf, high: float = math.inf) -> None:
        self.low, self.high = number_setting("low", low), number_setting("high", high)
        if self.low > self.high:
            raise SettingsError(f"low {low} is above high {high}: lower it")

    def _judge(self, table: Table) -> None:
        means = [spread.mean for spread in table.spreads()]  # NaN without a valid reward
        too_low, too_high = [m < self.low for m in means], [m > self.high for m in means]
        table.drop_groups(too_low, "filtered_count", "dropped_too_low")
        table.drop_groups(too_high, "filtered_count", "dropped_too_high")
        table.drop_groups(list(map(math.isnan, means)), "filtered_count")


class DAPODynamicSamplingFilter(BuiltinOperator):
    """Keeps groups in which some episodes, but not all, are correct.

    An episode is correct if `metrics[metric_key]`, or without that metric its reward, is above
    `correct_threshold`. One whose score is NaN or infinite counts on neither side.
    """

    name = "dapo_dynamic_sampling"
    _counters = ("filtered_count", "dropped_all_correct", "dropped_all_wrong")

    def __init__(self, metric_key: str = "accuracy", correct_threshold: float = 0.0) -> None:
        if not isinstance(metric_key, str) or not metric_key:
            raise SettingsError(f"metric_key must be the name of a metric, not {metric_key!r}")
        self.metric_key = metric_key
        self.correct_threshold = number_setting("correct_threshold", correct_threshold)
        self._warned = self._advised = False

    def _judge(self, table: Table) -> None:
        threshold, scores = self.correct_threshold, list(map(self._scores, table.groups))
        all_correct = [len(each) > 1 and each[0] > threshold for each in scores]
        all_wrong = [len(each) > 1 and each[-1] <= threshold for each in scores]
        if self._warned and not self._advised:
            for rows, each, *one_sided in zip(
                table.groups, scores, all_correct, all_wrong, strict=True
            ):
                if any(one_sided) and each[0] < each[-1] and self._advise(rows, each[0]):
                    break
        table.drop_groups(all_correct, "filtered_count", "dropped_all_correct")
        table.drop_groups(all_wrong, "filtered_count", "dropped_all_wrong")
        table.drop_groups([len(each) < 2 for each in scores], "filtered_count")

    def _scores(self, rows: list[Experience]) -> list[float]:
        """In rising order."""
        key, finals = self.metric_key, [row for row in rows if row.done]
        scores = [
            self._stand_in(row) if (score := row.metrics.get(key)) is None else float(score)
            for row in (finals if len(finals) > 1 else ())
        ]
        return sorted(filter(math.isfinite, scores))

    def _advise(self, rows: list[Experience], lowest: float) -> bool:
        """Warn of a group whose rewards differ, but are all on one side of the threshold."""
        finals = [row for row in rows if row.done]
        if any(self.metric_key in row.metrics for row in finals):
            return False
        keys = [
            key
            for key in finals[0].metrics
            if {as_number(row.metrics.get(key)) for row in finals} == {0, 1}
        ]
        fix = " or ".join(f"metric_key={key}" for key in keys) or f"correct_threshold={lowest:g}"
        self._advised = True
        warnings.warn(
            f"{self.name} drops groups whose rewards differ, since all are on one side of "
            f"{self.correct_threshold:g}: {fix} would tell them apart",
            stacklevel=1,
        )
        return True

    def _stand_in(self, row: Experience) -> float:
        if row.reward is None:
            raise ValueError(
                f"row {row.eid.uid!r} has neither metrics[{self.metric_key!r}] nor a reward: "
                "put invalid_reward_filter first, or set metric_key"
            )
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.name}: rows lack metrics[{self.metric_key!r}], so the reward stands in. "
                "If the reward is shaped, that defeats the filter: set metric_key.",
                stacklevel=1,
            )
        return float(row.reward)
