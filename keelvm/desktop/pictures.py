"""The screen's pixels. It is imported only when they are needed, since it needs Pillow."""

import io

import anyio
from PIL import Image, ImageChops

from vsock_rpc.internal import in_thread

from .rfb import PIXEL_ORDER, Area, Screen

_CARET = 3, 60  # A change of at most this width and height is a text cursor that blinks.


async def as_png(screen: Screen, area: Area, size: tuple[int, int]) -> bytes:
    picture = await _capture(screen, area)

    def encode() -> bytes:
        part = picture.crop(_box(area)).resize(size, Image.Resampling.LANCZOS)
        part.save(file := io.BytesIO(), "PNG", compress_level=3)
        return file.getvalue()

    return await in_thread(encode)


async def wait_until_still(screen: Screen, quiet: float) -> None:
    picture = await _capture(screen, screen.whole)
    with anyio.move_on_after(quiet) as scope:
        while True:
            await screen.request(screen.whole, changes=True)
            for area, pixels in await screen.next_update():
                part = _decode(area, pixels)
                changed = ImageChops.difference(picture.crop(_box(area)), part).getbbox()
                left, top, right, bottom = changed or (0, 0, 0, 0)
                if right - left > _CARET[0] or bottom - top > _CARET[1]:
                    scope.deadline = anyio.current_time() + quiet
                picture.paste(part, area[:2])


async def _capture(screen: Screen, area: Area) -> Image.Image:
    """Of the whole screen's size, and black outside the area."""
    await screen.request(area)
    picture = Image.new("RGB", screen.whole[2:])
    for part, pixels in await screen.next_update():
        picture.paste(_decode(part, pixels), part[:2])
    return picture


def _decode(area: Area, pixels: bytes) -> Image.Image:
    return Image.frombytes("RGB", area[2:], pixels, "raw", PIXEL_ORDER)


def _box(area: Area) -> tuple[int, int, int, int]:
    return area.x, area.y, area.x + area.width, area.y + area.height
