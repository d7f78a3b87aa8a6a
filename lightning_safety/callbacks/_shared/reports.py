"""What the ranks have told one monitor about a step."""

from collections.abc import Sequence

import numpy as np

from lightning_safety.distributed.host_group import HostGroup

RankReport = dict[str, float]
_TOTAL, _HIGHEST, _NEGATED_LOWEST, _HIGHEST_RANK = range(4)


class Reports:
    """The total and the range of each key over the ranks, whose size does not grow with them.

    It has no keys after a step in which the reports did not travel. NaN spoils a total, and is left out of a range.
    """

    def __init__(self, hosts: HostGroup, own: RankReport, summary: np.ndarray | None = None) -> None:
        self._hosts, self._own = hosts, own
        self._summary = {} if summary is None else dict(zip(own, summary.T.tolist(), strict=True))

    @classmethod
    def share(cls, hosts: HostGroup, own: Sequence[RankReport]) -> list["Reports"]:
        """A collective call, with one message for all these reports. Every rank gives the same keys."""
        values = np.array([value for report in own for value in report.values()], np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            summary = hosts.reduce(np.array([values, values, -values, np.full_like(values, hosts.rank)]), _merge)
        parts = np.split(summary, np.cumsum([len(report) for report in own])[:-1], axis=1)
        return [cls(hosts, report, part) for report, part in zip(own, parts, strict=True)]

    def __bool__(self) -> bool:
        return bool(self._summary)

    def __contains__(self, key: str) -> bool:
        return key in self._summary

    def total(self, key: str) -> float:
        return self._summary[key][_TOTAL]

    def mean(self, key: str) -> float:
        return self.total(key) / self._hosts.size

    def highest(self, key: str) -> float:
        return self._summary[key][_HIGHEST]

    def lowest(self, key: str) -> float:
        return -self._summary[key][_NEGATED_LOWEST]

    def highest_rank(self, key: str) -> int:
        """The first that has the highest value."""
        return int(self._summary[key][_HIGHEST_RANK])

    def by_rank(self, *keys: str) -> np.ndarray:
        """A row for each key. A collective call, for when something is wrong: its cost grows with the ranks."""
        return self._hosts.table([self._own[key] for key in keys]).T


def _merge(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    merged = np.fmax(lower, upper)
    merged[_TOTAL] = lower[_TOTAL] + upper[_TOTAL]
    merged[_HIGHEST_RANK] = np.where(lower[_HIGHEST] == merged[_HIGHEST], lower[_HIGHEST_RANK], upper[_HIGHEST_RANK])
    return merged
