"""Records the real `carl demo` for the README. Run it on an idle machine, with the model cached:

    make record                                        # record, then draw
    .venv/bin/python scripts/record_demo.py --draw     # draw again from docs/demo.cast

It writes docs/demo.cast (asciicast v2: every byte printed, and when), docs/demo.gif, and the marked
part of README.md. It needs the `dev` and `train` extras: pexpect, pyte, Pillow, and the font that
comes with matplotlib.
"""

import argparse
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import pexpect  # type: ignore[import-untyped]
import pyte
from huggingface_hub.constants import HF_HOME
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

from carl_core.files import write_text

ROOT = Path(__file__).parent.parent
CAST, GIF, README = ROOT / "docs" / "demo.cast", ROOT / "docs" / "demo.gif", ROOT / "README.md"
COLUMNS, ROWS = 98, 28
PROMPT = "\x1b[32m$\x1b[0m carl demo\r\n"
FRAMES, FRAME_MS, FIRST_MS, LAST_MS = 100, 150, 1000, 9000
RESULT = re.compile(r"^ +before +after\n.*?^Verdict .*?\n(?:Note .*?\n)?", re.MULTILINE | re.DOTALL)
MARKED = re.compile(r"(?<=record_demo.py writes from here -->\n).*?(?=<!-- to here)", re.DOTALL)
SECTION = """\
![carl demo trains a small model, and prints its accuracy before and after](docs/demo.gif)

This is a real run of {seconds:.0f} s, with the model already downloaded, shown sped up.
[demo.cast](docs/demo.cast) has the real timing. It ends:

```
{result}```
"""

CELL, MARGIN, FONT_SIZE = (9, 19), 14, 15
BACKGROUND = (13, 17, 23)
INKS = {
    "default": (220, 226, 232),
    "green": (86, 211, 100),
    "brown": (227, 179, 65),
    "cyan": (86, 212, 221),
    "brightred": (249, 38, 114),
    "white": (139, 148, 158),
    "brightblack": (72, 79, 88),
}
SHADES = 4
"""Of each ink. Smoother letters make a larger file."""

Printed = list[tuple[float, str]]


def record() -> Printed:
    with TemporaryDirectory() as home:
        ours = ("CARL_", "XDG_", "NO_COLOR", "COLORTERM", "COLUMNS", "LINES")
        env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        env |= {"HOME": home, "HF_HOME": HF_HOME, "TERM": "xterm"}
        carl, began, printed = Path(sys.executable).with_name("carl"), time.monotonic(), []
        with pexpect.spawn(
            str(carl), ["demo"], cwd=home, env=env, dimensions=(ROWS, COLUMNS), encoding="utf-8"
        ) as child:
            while True:
                try:
                    chunk = child.read_nonblocking(1 << 16, timeout=None)
                except pexpect.EOF:
                    break
                printed.append((round(time.monotonic() - began, 3), chunk))
    whole = "".join(chunk for _, chunk in printed)
    if child.exitstatus != 0:
        sys.exit(f"The demo failed, so nothing was written. It ended:\n{whole[-2000:]}")
    if leaked := [it for it in (home, HF_HOME, sys.prefix, str(ROOT)) if it in whole]:
        sys.exit(f"The demo printed {leaked[0]}, a path of this machine, so nothing was written.")
    return printed


def save(printed: Printed) -> None:
    header = {"version": 2, "width": COLUMNS, "height": ROWS, "command": "carl demo"}
    lines = [header, *([at, "o", chunk] for at, chunk in printed)]
    write_text(CAST, "".join(json.dumps(it, ensure_ascii=False) + "\n" for it in lines))


def load() -> Printed:
    _, *lines = CAST.read_text(encoding="utf-8").splitlines()
    return [(at, chunk) for at, _, chunk in map(json.loads, lines)]


def screens(printed: Printed, count: int = FRAMES) -> Iterator[pyte.Screen]:
    """The terminal at even intervals, so that all of it is sped up alike."""
    screen = pyte.Screen(COLUMNS, ROWS)
    stream, fed = pyte.Stream(screen), 0
    stream.feed(PROMPT)
    for frame in range(count + 1):
        while fed < len(printed) and printed[fed][0] <= printed[-1][0] * (frame / count):
            # pyte has no dim text, so it is drawn in grey.
            stream.feed(printed[fed][1].replace("\x1b[2m", "\x1b[37m"))
            fed += 1
        yield screen


def result_block(printed: Printed) -> str:
    *_, last = screens(printed, 1)
    if not (found := RESULT.search("".join(f"{line.rstrip()}\n" for line in last.display))):
        sys.exit("The last screen of the recording has no result.")
    return found[0]


def with_recording(readme: str, printed: Printed) -> str:
    section = SECTION.format(seconds=printed[-1][0], result=result_block(printed))
    changed, count = MARKED.subn(lambda _: section, readme)
    if count != 1:
        sys.exit("README.md has lost the two comments between which the recording goes.")
    return changed


def _picture(screen: pyte.Screen, fonts: dict[bool, ImageFont.FreeTypeFont]) -> Image.Image:
    image = Image.new(
        "RGB", (COLUMNS * CELL[0] + 2 * MARGIN, ROWS * CELL[1] + 2 * MARGIN), BACKGROUND
    )
    pen = ImageDraw.Draw(image)
    for row in range(ROWS):
        for column, char in screen.buffer[row].items():
            if char.data.strip():
                at = (MARGIN + column * CELL[0], MARGIN + row * CELL[1])
                pen.text(at, char.data, INKS.get(char.fg, INKS["default"]), fonts[char.bold])
    return image


def draw(printed: Printed) -> None:
    folder = Path(get_data_path(), "fonts", "ttf")
    fonts = {
        bold: ImageFont.truetype(folder / f"DejaVuSansMono{'-Bold' * bold}.ttf", FONT_SIZE)
        for bold in (False, True)
    }
    palette = Image.new("P", (1, 1))
    shades = (
        round(back + (fore - back) * shade / SHADES)
        for ink in INKS.values()
        for shade in range(1, SHADES + 1)
        for back, fore in zip(BACKGROUND, ink, strict=True)
    )
    palette.putpalette([*BACKGROUND, *shades])
    first, *rest = (
        _picture(screen, fonts).quantize(palette=palette, dither=Image.Dither.NONE)
        for screen in screens(printed)
    )
    durations = [FIRST_MS, *[FRAME_MS] * (FRAMES - 1), LAST_MS]
    first.save(GIF, save_all=True, append_images=rest, duration=durations, loop=0, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--draw", action="store_true", help="don't run the demo")
    if not parser.parse_args().draw:
        save(record())
    printed = load()
    draw(printed)
    write_text(README, with_recording(README.read_text(encoding="utf-8"), printed))
    sys.stdout.write(f"{printed[-1][0]:.0f} s; {GIF.name} is {GIF.stat().st_size // 1000} kB\n")


if __name__ == "__main__":
    main()
