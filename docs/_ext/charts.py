"""Draw lines as inline SVG, which takes its colours and fonts from the page."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape


def svg(width: float, height: float, label: str, parts: Iterable[str]) -> str:
    head = f'viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}"'
    return f'<svg class="chart" {head}>{"".join(parts)}</svg>'


def text(x: float, y: float, words: str, anchor: str = "middle", style: str = "") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text class="{style}" {place}>{escape(words)}</text>'


@dataclass(frozen=True)
class Frame:
    """A box of the picture, and the ranges of the data that fill it."""

    left: float
    top: float
    width: float
    height: float
    x_range: tuple[float, float]
    y_range: tuple[float, float]

    def x(self, value: float) -> float:
        low, high = self.x_range
        return self.left + self.width * (value - low) / (high - low)

    def y(self, value: float) -> float:
        low, high = self.y_range
        return self.top + self.height * (high - value) / (high - low)

    def line(self, xs: Iterable[float], ys: Iterable[float], style: str) -> str:
        points = " ".join(f"{self.x(x):.1f},{self.y(y):.1f}" for x, y in zip(xs, ys, strict=True))
        return f'<polyline class="{style}" points="{points}"/>'

    def dot(self, x: float, y: float, style: str) -> str:
        return f'<circle class="{style}" cx="{self.x(x):.1f}" cy="{self.y(y):.1f}" r="3"/>'


def curve_frame(values: Sequence[float]) -> Frame:
    return Frame(46, 30, 340, 140, (0, len(values)), (0, max(values)))


def curve(values: Sequence[float], x_label: str, y_label: str) -> str:
    """Plot values against their index, with labelled axes."""
    frame = curve_frame(values)
    parts = [text(0, 13, y_label, "start"), text(frame.x(len(values) / 2), 208, x_label)]
    for level in (0, max(values) / 2, max(values)):
        parts.append(frame.line(frame.x_range, (level, level), "grid"))
        parts.append(text(40, frame.y(level) + 4, f"{level:.2g}", "end", "level"))
    for index in range(0, len(values) + 1, len(values) // 5):
        parts.append(text(frame.x(index), 188, str(index)))
    return svg(400, 214, y_label, [*parts, frame.line(range(len(values)), values, "data")])


def sketch(values: Sequence[float], label: str) -> str:
    """Plot values against their index, small and without numbers."""
    frame = Frame(8, 10, 164, 64, (0, len(values) - 1), (0, max(values)))
    axis = frame.line(frame.x_range, (0, 0), "grid")
    return svg(180, 82, label, [axis, frame.line(range(len(values)), values, "data")])
