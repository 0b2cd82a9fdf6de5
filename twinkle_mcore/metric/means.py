"""Means over all data ranks, kept as sums so that they take no more memory as a run goes on."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinkle_mcore.metric.base import Metric
from twinkle_mcore.runtime.arrays import as_array


class MeanMetric(Metric):
    def reset(self) -> None:
        self._sums: dict[str, np.ndarray] = {}

    def add(self, named_values: Mapping[str, Any]) -> None:
        for name, given in named_values.items():
            if (values := as_array(given).astype(float)).size:
                self._sums[name] = self._sums.get(name, 0) + np.array([values.size, values.sum(), (values**2).sum()])

    def moments(self) -> dict[str, tuple[float, float]]:
        """Collective: each name's mean and unbiased standard deviation."""
        sums: dict[str, Any] = defaultdict(float)
        for name, own in self.gather_results(list(self._sums.items())):
            sums[name] += own
        return {
            name: (float(total / count), float(np.sqrt(max(squares - total**2 / count, 0) / max(count - 1, 1))))
            for name, (count, total, squares) in sums.items()
        }

    def calculate(self) -> dict[str, float]:
        return {name: mean for name, (mean, _) in self.moments().items()}
