"""The ratios against the peers, as bars on a logarithmic scale."""

import math
from html import escape

LEFT, WIDTH, ROW, LOW, HIGH = 330, 400, 26, 0.25, 1024


def x(ratio):
    return round(LEFT + WIDTH * math.log(min(max(ratio, LOW), HIGH) / LOW, HIGH / LOW))


def text(at, y, words, anchor):
    return f'<text x="{at}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(targets):
    rows = [row for row in targets if row["chart"]]
    bottom = 40 + ROW * len(rows)
    parts = [
        text(
            400,
            20,
            "keelvm's speed as a multiple of each peer's. A black tick marks the target.",
            "middle",
        )
    ]
    for tick in (0.25, 1, 4, 16, 64, 256, 1024):
        parts.append(f'<path d="M{x(tick)} 34V{bottom}" stroke="#ccc"/>')
        parts.append(text(x(tick), bottom + 16, f"{tick:g}", "middle"))
    for number, row in enumerate(rows):
        top, (start, end) = 40 + ROW * number, sorted((x(1), x(row["value"])))
        colour = "#2a7ab0" if row["met"] else "#d1603d"
        parts += [
            text(LEFT - 8, top + 13, row["title"], "end"),
            f'<rect x="{start}" y="{top}" width="{end - start}" height="16" fill="{colour}"/>',
            f'<path d="M{x(row["least"])} {top - 3}v22" stroke="#000" stroke-width="2"/>',
            text(795, top + 13, f"{row['value']:.3g}", "end"),
        ]
    size = f'width="800" height="{bottom + 26}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
