"""The statistics of a `bench serve` run, as JSON and as a table."""

from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from .serve_settings import Metric, Reporting
from .traffic import Outcome

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    setup: dict[str, Any]
    outcomes: list[Outcome]
    duration: float
    settings: Reporting

    @property
    def completed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.error]

    @property
    def errors(self) -> list[str]:
        return [outcome.error for outcome in self.outcomes if outcome.error]

    def as_json(self) -> dict[str, Any]:
        facts = {"version": FORMAT_VERSION, **self.setup, **self._totals()}
        for metric in get_args(Metric):
            facts |= {f"{name}_{metric}_ms": ms for name, ms in self._statistics(metric).items()}
        if self.settings.save_detailed:
            for key, name in _DETAILS.items():
                facts[key] = [getattr(outcome, name) for outcome in self.outcomes]
        return facts

    def __str__(self) -> str:
        totals = self._totals()
        lines = [f"{self.setup['model_id']} at {self.setup['endpoint']}"]
        for key, label in _LABELS.items():
            if totals[key] is not None:
                lines.append(f"{label:<26}{_cell(totals[key])}")
        rows = {metric: self._statistics(metric) for metric in self.settings.percentile_metrics}
        for index, (metric, row) in enumerate(rows.items()):
            if index == 0:
                lines += "", f"{'Milliseconds':<14}" + "".join(f"{name:>12}" for name in row)
            lines.append(f"{metric.upper():<14}" + "".join(map(_cell, row.values())))
        return "\n".join(lines)

    def _totals(self) -> dict[str, Any]:
        completed = self.completed
        read = sum(outcome.input_len for outcome in completed)
        written = sum(outcome.output_len for outcome in completed)
        good = sum(map(self._is_good, completed))
        return {
            "duration": self.duration,
            "completed": len(completed),
            "failed": len(self.errors),
            "total_input_tokens": read,
            "total_output_tokens": written,
            "request_throughput": len(completed) / self.duration,
            "request_goodput": good / self.duration if self.settings.goodput else None,
            "output_throughput": written / self.duration,
            "total_token_throughput": (read + written) / self.duration,
        }

    def _is_good(self, outcome: Outcome) -> bool:
        limits = self.settings.goodput.items()
        return all(1000 * (getattr(outcome, metric) or 0) <= ms for metric, ms in limits)

    def _statistics(self, metric: Metric) -> dict[str, float | None]:
        """In milliseconds, or None if there is nothing to measure."""
        values = [getattr(outcome, metric) for outcome in self.completed]
        values = [value for value in values if value is not None]
        ms = 1000 * np.hstack(values or [[]])
        points = {f"p{point:g}": point for point in self.settings.metric_percentiles}
        if not ms.size:
            return dict.fromkeys(("mean", "median", "std", *points))
        found = {"mean": ms.mean(), "median": np.median(ms), "std": ms.std()}
        found |= {name: np.percentile(ms, point) for name, point in points.items()}
        return {name: float(value) for name, value in found.items()}


def _cell(value: float | None) -> str:
    return (
        f"{value:12.2f}" if isinstance(value, float) else f"{'-' if value is None else value:>12}"
    )


_LABELS = {
    "completed": "Completed requests",
    "failed": "Failed requests",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Requests/s",
    "request_goodput": "Requests/s within limits",
    "output_throughput": "Output tokens/s",
    "total_token_throughput": "Total tokens/s",
}
_DETAILS = {
    "input_lens": "input_len",
    "output_lens": "output_len",
    "ttfts": "ttft",
    "itls": "itl",
    "generated_texts": "text",
    "errors": "error",
}
