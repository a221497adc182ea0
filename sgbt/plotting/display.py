"""The base class of the displays."""

from collections.abc import Sequence
from typing import Any, Self

from sgbt._utils.imports import import_extra


def draw_legend(ax: Any, named_lines: Sequence[Any] = ()) -> None:
    """Draw each label once, as plain text. A label of ``named_lines`` may start with "_"."""
    # Displays that share the axes repeat the entries of their reference lines.
    handles = [*named_lines, *ax.get_legend_handles_labels()[0]]
    entries = {handle.get_label(): handle for handle in handles}
    for text in ax.legend(entries.values(), entries).get_texts():
        text.set_parse_math(False)


class Display:
    def plot(self, ax: Any = None) -> Self:
        """Draw the plot, and set ``ax_`` and ``figure_``.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            The axes to draw on. If None, a new figure is created.

        Returns
        -------
        self
            The display.
        """
        if ax is None:
            _, ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")
        self.ax_, self.figure_ = ax, ax.figure
        self._draw_axes(ax)
        return self

    def _draw_axes(self, ax: Any) -> None:
        raise NotImplementedError
