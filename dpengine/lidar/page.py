"""A white page to draw on, with lines of text in any script that an installed font covers."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from PIL import Image, ImageDraw, ImageFilter, ImageFont

Color = tuple[int, ...]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

WHITE, BLACK = (255, 255, 255), (0, 0, 0)
MARGIN = 8

CARD_WIDTH, CARD_HEIGHT, CARD_TEXT, CARD_LINE = 630, 420, 20, 21
"""In pixels: about twice the size at which TensorBoard first shows an image."""

# Pillow's own font has little more than ASCII. These come with Linux, macOS or Windows.
_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    "Arial Unicode.ttf",
    *("arial.ttf", "msyh.ttc", "malgun.ttf"),
)


class Page:
    def __init__(self, width: int, height: int, text_size: int) -> None:
        self.image = Image.new("RGB", (width, height), WHITE)
        self.pen = ImageDraw.Draw(self.image)
        self._text_size = text_size

    def write(
        self, x: int, y: int, text: str, align: str = "l", ink: Color = BLACK, size: int = 0
    ) -> None:
        """One line, centred on `y`. `align` puts its left ("l"), middle or right at `x`."""
        size = size or self._text_size
        self.pen.text((x, y), text, ink, _font(text, size), anchor=f"{align}m")

    def softened(self) -> Image.Image:
        """For a card. TensorBoard shrinks it by dropping pixels, which would break thin strokes."""
        return self.image.filter(ImageFilter.BoxBlur(0.5))


def class_label(number: int, name: str, room: int, size: int) -> str:
    """A class's name within `room` pixels. Its number stands in if no font can show it."""
    name = " ".join(name.split())
    if not _covers(_font(name, size), name):
        return f"class {number}"
    label, half = name, min(len(name) // 2, room // 4)
    while half and widest([label], size) > room:  # long names often differ only at one end
        label, half = f"{name[:half]}..{name[-half:]}", half - 1
    return label


def widest(texts: Iterable[str], size: int) -> int:
    return round(max((_font(text, size).getlength(text) for text in texts), default=0))


def _font(text: str, size: int) -> Font:
    own = _own_font(size)
    if _covers(own, text):
        return own
    return next((font for font in _system_fonts(size) if _covers(font, text)), own)


def _covers(font: Font, text: str) -> bool:
    # A font draws the same box for every character that it lacks, as for the one that none has.
    return text.isascii() or _glyph(font, "\uffff") not in (
        _glyph(font, letter) for letter in text if not letter.isascii()
    )


@cache
def _glyph(font: Font, letter: str) -> bytes:
    return bytes(font.getmask(letter))


@cache
def _own_font(size: int) -> Font:
    return ImageFont.load_default(size)


@cache
def _system_fonts(size: int) -> list[Font]:
    fonts: list[Font] = []
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    return fonts
