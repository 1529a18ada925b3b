"""Runs `shoal demo`, and writes what it printed, at its real pace, as an animated SVG.

.venv/bin/python docs/record_demo.py
"""

import re
import subprocess
import sys
import textwrap
import time
from html import escape
from pathlib import Path

COLUMNS, CHARACTER, LINE, MARGIN, TITLE_BAR = 104, 7.85, 20, 20, 32
LONGEST_WAIT, LAST_FRAME = 1.5, 8.0
"""Seconds. Longer waits are cut short; the times in the text are the real ones."""
COLOURS = {
    r"^\$|bit for bit": "#5bc982",
    r"run:|^RUN": "#ffffff",
    r"killed|lost": "#f7858a",
    r"joined": "#6aa9ff",
    r"removed|left": "#e5b354",
}


def record() -> list[tuple[float, str]]:
    lines, now, last = [(0.0, "$ shoal demo")], 0.0, time.monotonic()
    command = [sys.executable, "-u", "-m", "shoal", "demo"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        for text in demo.stdout:
            now, last = now + min(time.monotonic() - last, LONGEST_WAIT), time.monotonic()
            wrapped = textwrap.wrap(text, COLUMNS, subsequent_indent=" " * 11)
            lines += [(now, part) for part in wrapped or [""]]
    if demo.returncode:
        sys.exit("the demo failed, and nothing was written")
    return lines


def draw(lines: list[tuple[float, str]]) -> str:
    width = round(COLUMNS * CHARACTER) + 2 * MARGIN
    height, seconds = TITLE_BAR + len(lines) * LINE + MARGIN, lines[-1][0] + LAST_FRAME
    frames, texts = [], []
    for row, (at, text) in enumerate(lines):
        colour = next((c for pattern, c in COLOURS.items() if re.search(pattern, text)), "#b6c2d0")
        frames.append(f"@keyframes r{row}{{0%{{opacity:0}}{at / seconds:.1%},to{{opacity:1}}}}")
        place = f'x="{MARGIN}" y="{TITLE_BAR + (row + 1) * LINE}" fill="{colour}"'
        texts.append(f'<text {place} style="animation-name:r{row}">{escape(text)}</text>')
    dots = [f'<circle cx="{MARGIN + 5 + 18 * i}" cy="20" r="5" fill="#3b4654"/>' for i in range(3)]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" xml:space="preserve"><style>',
            "text{font:13px ui-monospace,Menlo,'DejaVu Sans Mono',monospace;white-space:pre}",
            f"text{{animation:{seconds:.1f}s step-end infinite}}",
            "@media(prefers-reduced-motion){text{animation:none!important}}",
            *frames,
            f'</style><rect width="{width}" height="{height}" rx="10" fill="#171c23"/>',
            *dots,
            *texts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("demo.svg").write_text(draw(record()))
