"""The report as an SVG chart: one bar for each method, scaled within its work."""

from html import escape
from itertools import groupby
from typing import Any

from xipc.cli.bench.timing import spelled

_WIDTH, _LABELS, _BAR, _ROW = 760, 270, 390, 19


def chart(report: dict[str, Any]) -> str:
    title = f"xipc bench on {report['device']}: median time, shorter is better"
    parts, y = [f'<text x="10" y="22" font-size="15" font-weight="bold">{escape(title)}</text>'], 30
    for work, group in groupby(report["results"], key=lambda row: row["work"]):
        rows = list(group)
        if len(rows) < 2:
            continue
        y += _ROW + 6
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(work)}</text>')
        longest = max(row["seconds"] for row in rows)
        for row in rows:
            y += _ROW
            width = _BAR * row["seconds"] / longest
            bar = f'x="{_LABELS}" y="{y - 12}" width="{width:.1f}" height="14"'
            colour = "#1f6feb" if row["method"] == "xipc" else "#9aa4af"
            parts += [
                f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(row["method"])}</text>',
                f'<rect {bar} fill="{colour}"/>',
                f'<text x="{_LABELS + width + 6:.1f}" y="{y}">{spelled(row["seconds"])}</text>',
            ]
    size = f'width="{_WIDTH}" height="{y + 14}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
