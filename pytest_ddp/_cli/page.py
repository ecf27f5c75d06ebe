"""The audit's report as one HTML page, which needs no server and no network."""

import linecache
import math
from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources
from string import Template

from pytest_ddp._rules.recording import Recording
from pytest_ddp._timeline.drawing import render_page
from pytest_ddp._timeline.lanes import lanes_of
from pytest_ddp._timeline.rows import rows_of
from pytest_ddp.checks.auditing.report import AuditReport, Entry, Plot

BEGINS = "<!doctype html>\n<!-- pytest-ddp audit -->"
#: A plot's size, and the edges of its drawing area.
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 200, 64, 428, 12, 166
#: With more steps than this, a line has no dots.
_MOST_DOTS = 40
_LINES_AROUND = 2


def render(report: AuditReport, title: str) -> str:
    checks = (
        f'<tr><th>{name}</th><td class="{status.replace(" ", "-")}">{status}</td>'
        f"<td>{escape(note)}</td></tr>"
        for name, status, note in report.checks
    )
    first = report.recording and _timeline(report.recording, title, "The job's first run", "")
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return Template(template).substitute(
        title=escape(title),
        headline=escape(report.headline.capitalize()),
        verdict="failed" if report.has_failed else "passed",
        checks="\n".join(checks),
        remarks="\n".join(f'<p class="faint">{escape(text)}</p>' for text in report.remarks),
        findings="\n".join(_finding(entry, title) for entry in report.entries) or "<p>None.</p>",
        timeline=f"<h2>Timeline</h2>\n{first}" if first else "",
    )


def _finding(entry: Entry, title: str) -> str:
    finding = entry.finding
    parts = [
        f'<article class="{finding.severity}"><p><b>{finding.severity}</b> ',
        f'<code>{escape(finding.code)}</code> <span class="faint">from {entry.check}</span></p>',
        f"<h3>{escape(finding.message)}</h3>",
        *_source(entry),
        finding.details and f"<pre>{escape(finding.details.strip(chr(10)))}</pre>",
        '<div class="plots">',
        *(_plot(plot, finding.step) for plot in entry.plots),
        "</div><dl>",
        finding.cause and f"<dt>Cause</dt><dd>{escape(finding.cause)}</dd>",
        finding.remedy and f"<dt>Remedy</dt><dd>{escape(finding.remedy)}</dd>",
        *(f"<dt>Also</dt><dd>{escape(own.removeprefix('Also '))}</dd>" for own in entry.effects),
        f"<dt>Replay</dt><dd><code>{escape(entry.replay)}</code></dd></dl>",
    ]
    if entry.recording:
        frame = _timeline(entry.recording, title, finding.message, str(finding))
        parts.append(f"<details><summary>The timeline of that run</summary>{frame}</details>")
    return "".join([*parts, "</article>"])


def _source(entry: Entry) -> Iterator[str]:
    yield f'<p class="faint">{escape(entry.finding.where)}</p>'
    digits = entry.finding.where.rpartition(":")[2]
    if digits.isdecimal() and linecache.getline(entry.path, at := int(digits)):
        yield '<pre class="source">'
        for number in range(max(1, at - _LINES_AROUND), at + _LINES_AROUND + 1):
            if line := linecache.getline(entry.path, number):
                text = f"{number:4}  {escape(line.rstrip())}"
                yield f"<mark>{text}</mark>\n" if number == at else f"{text}\n"
        yield "</pre>"


def _timeline(recording: Recording, title: str, headline: str, report: str) -> str:
    dropped = sum(calls.total() for calls in recording.log.dropped)
    rows = rows_of(lanes_of(recording), are_whole=not dropped)
    inner = escape(render_page(title, headline, report, rows, dropped))
    return f'<iframe title="Timeline" sandbox="allow-scripts" srcdoc="{inner}"></iframe>'


def _plot(plot: Plot, step: int | None) -> str:
    """Draw two runs' lines, and mark where they first differ, from the finding's step on."""
    lines = {
        label: {number: value for number, value in sorted(own.items()) if math.isfinite(value)}
        for label, own in plot.lines.items()
    }
    if len(lines) != 2 or not all(lines.values()):
        return ""
    steps = _Axis([number for own in lines.values() for number in own], _LEFT, _RIGHT)
    values = _Axis([value for own in lines.values() for value in own.values()], _BOTTOM, _TOP)
    one, other = plot.lines.values()
    step = _parting_step(one, other, step or 0)
    parts = [f'<path class="axes" d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"/>']
    for value, text in zip(values.ticks, _distinct_texts(values.ticks), strict=True):
        parts.append(_label(_LEFT - 6, values.at(value) + 4, "end", text))
    for number in dict.fromkeys(map(round, steps.ticks)):
        parts.append(_label(steps.at(number), _BOTTOM + 16, "middle", str(number)))
    parts.append(_label((_LEFT + _RIGHT) / 2, _HEIGHT - 2, "middle", "optimizer step"))
    if step is not None and steps.ticks[0] <= step <= steps.ticks[-1]:
        parts.append(f'<path class="parting" d="M{steps.at(step)} {_TOP}V{_BOTTOM}"/>')
    for run, own in enumerate(lines.values()):
        points = {n: (steps.at(n), values.at(value)) for n, value in own.items()}
        joined = " ".join(f"{x},{y}" for x, y in points.values())
        parts.append(f'<polyline class="run{run}" points="{joined}"/>')
        for number, (x, y) in points.items() if len(points) <= _MOST_DOTS else ():
            hint = f"<title>step {number}: {own[number]:.6g}</title>"
            parts.append(
                f'<circle class="run{run}" cx="{x}" cy="{y}" r="{4 - 2 * run}">{hint}</circle>'
            )
    legend = "".join(
        f' <span class="run{n}">{escape(label)}</span>' for n, label in enumerate(lines)
    )
    legend += f' <span class="parting">they part in step {step}</span>' if step else ""
    picture = f'<svg role="img" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg>'
    return f"<figure><figcaption><b>{escape(plot.title)}</b>{legend}</figcaption>{picture}</figure>"


def _parting_step(one: dict[int, float], other: dict[int, float], start: int) -> int | None:
    shared = sorted(number for number in one.keys() & other.keys() if number >= start)
    differing = (n for n in shared if not math.isclose(one[n], other[n], rel_tol=1e-4))
    # NaN is close to nothing, but two runs that both have it do not part.
    return next((n for n in differing if not (math.isnan(one[n]) and math.isnan(other[n]))), None)


def _distinct_texts(ticks: Sequence[float]) -> list[str]:
    """Write the numbers with no more digits than tell them apart, and than there is room for."""
    choices = [[f"{tick:.{digits}g}" for tick in ticks] for digits in range(3, 7)]
    return next((texts for texts in choices if len(set(texts)) == len(ticks)), choices[0])


def _label(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'


class _Axis:
    """Spreads the range of some numbers between two coordinates."""

    def __init__(self, numbers: Sequence[float], start: int, end: int) -> None:
        low, high = min(numbers), max(numbers)
        self.ticks, self._ends = sorted({low, (low + high) / 2, high}), (start, end)

    def at(self, number: float) -> float:
        (start, end), span = self._ends, self.ticks[-1] - self.ticks[0]
        share = (number - self.ticks[0]) / span if span else 0.5
        return round(start + (0.04 + 0.92 * share) * (end - start), 1)
