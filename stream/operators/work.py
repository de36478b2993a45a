"""What passes through a chain of operators."""

from typing import Any, TypeAlias

import msgspec

from stream.events import Group, Reject, StepEnd
from stream.metrics.rollouts import Episodes, valid_rewards
from stream.operators.rewards import Spread, spread_of
from stream.record.eid import Label
from stream.record.experience import Experience
from stream.window.snapshot import WaitingGroup


class Work(msgspec.Struct):
    """A group on its way through the operators.

    What happens to it is noted here, and counted only when it leaves, in stream order. That is why
    neither the size of chunks nor the timing of async operators shows in a result.
    """

    group: Group
    step: Label
    seen: Episodes | None = None  # as it left the window; None for a group that an operator made
    seen_rows: int = 0
    added: int = 0
    counts: dict[str, int] = {}
    samples: list[tuple[str, Any]] = []  # each a path and a value, for `Figures.observe`
    # Its entries in the table's columns, which one operator leaves for the next.
    _rewards: list[float] | None = None
    _spread: Spread | None = None
    saved: WaitingGroup | None = None  # for a checkpoint, if one may overtake it
    lacks_rewards: bool = False  # if so, `seen` takes the first rewards that an operator gives
    part: str | None = None  # under `metrics_by`, such as "env=math"

    @property
    def received(self) -> int:
        """Its rows that the ledger knows of. Added ones enter it when they leave."""
        return len(self.group.rows) + len(self.group.dropped) - self.added

    @property
    def every_row(self) -> list[Experience]:
        return self.group.rows + [reject.row for reject in self.group.dropped if reject.row]

    def rewards(self) -> list[float]:
        """The valid rewards of its finished episodes."""
        if self._rewards is None:
            self._rewards = valid_rewards(self.group.rows)
        return self._rewards

    def spread(self) -> Spread:
        if self._spread is None:
            self._spread = spread_of(self.rewards())
        return self._spread

    def set_rows(self, rows: list[Experience]) -> None:
        self.group.rows, self._rewards, self._spread = rows, None, None

    def drop_rows(self, reason: str, detail: str = "") -> None:
        self.group.dropped += [Reject(reason, row, detail) for row in self.group.rows]
        self.set_rows([])


class Barrier(msgspec.Struct):
    """A checkpoint of the window, on its way behind all that had left the window by then.

    What it overtakes is saved with it.
    """

    state: Any
    waiting: list[WaitingGroup] = []
    ended: list[Label] = []  # the steps whose StepEnd it has overtaken


Item: TypeAlias = Work | Reject | StepEnd | Barrier
