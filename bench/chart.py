"""The CPU figures as an SVG of bars, a panel for each case."""

from html import escape

OURS, THEIRS = "#0b7285", "#adb5bd"
WIDTH, LABELS, BARS, ROW = 420, 100, 230, 20


def write_chart(path, rows):
    """A panel's scale ends at its slowest bar that is not ten times ours. Those are cut short."""
    parts, tallest = [], 0
    for number, (title, figures) in enumerate(rows.items()):
        left, top = 16 + number % 2 * WIDTH, 28 + number // 2 * (len(figures) * ROW + 44)
        scale = max(each for each in figures.values() if each < 10 * figures["tokenweir"])
        parts.append(f'<text x="{left}" y="{top}" font-weight="600">{escape(title)}</text>')
        for place, (name, figure) in enumerate(sorted(figures.items(), key=lambda pair: pair[1])):
            y, length = top + 10 + place * ROW, BARS * min(figure / scale, 1.05)
            shown = f"{figure:,.{1 if figure < 100 else 0}f}" + " (cut)" * (figure > scale)
            parts += [
                f'<text x="{left}" y="{y + 12}">{name}</text>',
                f'<rect x="{left + LABELS}" y="{y}" width="{length:.1f}" height="15" '
                f'fill="{OURS if name == "tokenweir" else THEIRS}"/>',
                f'<text x="{left + LABELS + length + 5:.1f}" y="{y + 12}">{shown}</text>',
            ]
            tallest = max(tallest, y + ROW)
    parts.append(f'<text x="16" y="{tallest + 22}">Microseconds of CPU; less is better.</text>')
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * WIDTH + 32}" height="{tallest + 36}" '
        'font-family="sans-serif" font-size="12" fill="#212529">\n'
        '<rect width="100%" height="100%" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
