"""Convert a node's histogram to a client's report, and a total of reports back to a histogram.

Without a `ReportFormat` the report is the histogram, which has the smallest norm. All arithmetic
is in integers, so without noise every layout decodes to exactly the same sums. With noise a layout
holds several estimates of the node's total, and decoding reconciles them.
"""

import numpy as np

from sgbt._utils.arrays import Array
from sgbt.federated.options import ReportFormat
from sgbt.tree.layout import HistogramLayout


def _round_to_integers(values: Array) -> Array:
    return np.rint(values).astype(np.int64)


class ReportLayout:
    """Converts along the last axis. A feature's last bin is no split: its right side is empty."""

    def __init__(self, layout: HistogramLayout, report: ReportFormat | None) -> None:
        self._layout, self._last_bins = layout, layout.starts + layout.widths - 1
        self._split_bins = np.delete(np.arange(layout.n_total_bins), self._last_bins)
        n_splits = len(self._split_bins)
        features = np.searchsorted(self._last_bins, self._split_bins)
        # For each split, the index of its feature's first split.
        self._first_splits = np.searchsorted(features, features)
        self._is_first = self._first_splits == np.arange(n_splits)
        self.report, self.size = report if n_splits else None, layout.n_total_bins
        if self.report is not None:
            self.size = 2 * n_splits if self.report.both_sides else n_splits + 1

    def encode_histograms(self, histograms: Array) -> Array:
        """Return the reports. This may overwrite ``histograms``."""
        if (report := self.report) is None:
            return histograms
        cumulative = self._layout.accumulate_bins(histograms)
        left, total = cumulative.take(self._split_bins, axis=-1), cumulative[..., -1:]
        if report.both_sides:
            rest = self._subtract_within_features(total - left)
        else:
            rest = total if report.node_sum else total - left[..., -1:]
        reports = np.concatenate([self._subtract_within_features(left), rest], axis=-1)
        return np.diff(reports, prepend=0) if report.per_node_difference else reports

    def _subtract_within_features(self, sums: Array) -> Array:
        if self.report is None or not self.report.per_feature_difference:
            return sums
        return np.where(self._is_first, sums, np.diff(sums, prepend=0))

    def _accumulate_within_features(self, values: Array) -> Array:
        if self.report is None or not self.report.per_feature_difference:
            return values
        cumulative = values.cumsum(axis=-1)
        return cumulative - (cumulative - values).take(self._first_splits, axis=-1)

    def decode_reports(self, reports: Array) -> Array:
        """Return histograms in which every feature has the same total."""
        if (report := self.report) is None:
            return self._equalize_totals(reports)
        reports = reports.cumsum(axis=-1) if report.per_node_difference else reports
        left, rest = np.split(reports, [len(self._split_bins)], axis=-1)
        left = self._accumulate_within_features(left)
        if report.both_sides:
            totals = left + self._accumulate_within_features(rest)
            first = totals[..., :1]
            total = first + _round_to_integers((totals - first).mean(axis=-1, keepdims=True))
            left = left - (totals - total) // 2
        else:
            total = rest if report.node_sum else rest + left[..., -1:]
        cumulative = total.repeat(self._layout.n_total_bins, axis=-1)
        cumulative[..., self._split_bins] = left
        histograms = np.diff(cumulative, prepend=0)
        histograms[..., self._layout.starts[1:]] += total
        return histograms

    def _equalize_totals(self, histograms: Array) -> Array:
        widths = self._layout.widths
        totals = np.add.reduceat(histograms, self._layout.starts, axis=-1)
        excess = totals - totals[..., :1]
        if not excess.any():
            return histograms
        # The noise variance of a feature's total is proportional to its number of bins.
        excess -= _round_to_integers(np.average(excess, axis=-1, weights=1 / widths, keepdims=True))
        excess_per_bin, remainder = np.divmod(excess, widths)
        histograms = histograms - excess_per_bin.repeat(widths, axis=-1)
        histograms[..., self._last_bins] -= remainder
        return histograms
