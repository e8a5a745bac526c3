"""The forest plot: each row's gain and interval, as text and as an image."""

from dataclasses import asdict, dataclass
from io import BytesIO

from carl.research.sweeps import figures
from carl.research.sweeps.figures import Figures
from carl.research.sweeps.report import Report
from carl.runtime.extras import require_extra
from carl_core.hashing import hash_value

WIDTH = 45
LONGEST_LABEL = 22
COLOURS = {"better": "#1b7837", "no worse": "#2166ac", "worse": "#b2182b"}
GREY = "#666666"


@dataclass(frozen=True)
class Line:
    label: str
    verdict: str
    points: tuple[float, ...]
    """The low end, the gain and the high end; or none."""
    words: str


@dataclass(frozen=True)
class Forest:
    title: str
    axis: str
    margin: float
    lines: list[Line]

    @classmethod
    def of(cls, report: Report) -> "Forest | None":
        if not any(row["comparison"] for row in report["rows"]):
            return None
        shown, lines = Figures(report), []
        for row in report["rows"]:
            found = row["comparison"]
            # Rounded, so that another machine's last digits don't make another image.
            ends = [round(found[key] * shown.scale, 6) for key in ("low", "gain", "high") if found]
            words = shown.gain(found) if found else ""
            confounded = found and any(each["blocking"] for each in row["confounders"])
            verdict = figures.verdict(row) + ", confounded" * bool(confounded)
            lines.append(Line(figures.label(row), verdict, (*ends,), words))
        axis = f"Gain over the anchor, in {shown.unit}; right is better"
        return cls(f"Sweep {report['sweep_id']}", axis, report["margin"] * shown.scale, lines)

    @property
    def digest(self) -> str:
        return hash_value(asdict(self))

    @property
    def span(self) -> tuple[float, float]:
        points = [0, -self.margin, *(point for line in self.lines for point in line.points)]
        room = (max(points) - min(points)) / 30 or 1
        return min(points) - room, max(points) + room

    def text(self) -> list[str]:
        (low, high), drawn = self.span, []
        indent = min(LONGEST_LABEL, max(len(line.label) for line in self.lines))

        def at(value: float) -> int:
            return round((value - low) / (high - low) * (WIDTH - 1))

        for line in self.lines:
            cells = [" "] * WIDTH
            cells[at(-self.margin)], cells[at(0)] = "┊", "│"
            if line.points:
                left, middle, right = map(at, line.points)
                cells[left : right + 1] = ["─"] * (right + 1 - left)
                cells[at(0)] = "┼" if left < at(0) < right else cells[at(0)]
                cells[left], cells[right], cells[middle] = "├", "┤", "●"
            drawn.append(f"{line.label[:indent]:<{indent}}  {''.join(cells)}  {line.verdict}")
        ticks = f"{'0':>{at(0) + 1}}".ljust(WIDTH)
        left_end, right_end = (f"{float(f'{end:.2g}'):+g}" for end in (low, high))
        if at(0) > len(left_end):
            ticks = left_end + ticks[len(left_end) :]
        if at(0) < WIDTH - len(right_end) - 1:
            ticks = ticks[: -len(right_end)] + right_end
        return [*drawn, f"{'':<{indent}}  {ticks}".rstrip()]

    def image(self) -> bytes:
        require_extra("research")
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 1.5 + 0.38 * len(self.lines)), dpi=130, layout="constrained")
        axes, places = figure.add_subplot(), range(len(self.lines))
        axes.axvline(0, color="black", linewidth=0.9)
        margin = axes.axvline(-self.margin, color=GREY, linewidth=0.9, linestyle=":")
        for place, line in enumerate(self.lines):
            if line.points:
                (low, gain, high), colour = line.points, COLOURS.get(line.verdict, GREY)
                axes.plot([low, high], [place, place], color=colour, marker="|", markersize=9)
                axes.plot([gain], [place], color=colour, marker="o")
        axes.set(xlim=self.span, ylim=(len(self.lines) - 0.5, -0.5), xlabel=self.axis)
        axes.set_title(self.title, loc="left")
        axes.set_yticks(places, [line.label for line in self.lines])
        beside = axes.secondary_yaxis("right")
        beside.set_yticks(places, [f"{it.words}  {it.verdict}".strip() for it in self.lines])
        for each in (axes, beside):
            each.tick_params(axis="y", length=0)
            each.spines[["top", "left", "right"]].set_visible(False)
        words = ["No worse, if the whole interval is right of this"]
        figure.legend([margin], words, loc="outside lower center", frameon=False, fontsize=8)
        figure.savefig(file := BytesIO(), format="png", metadata={"Comment": self.digest})
        return file.getvalue()
