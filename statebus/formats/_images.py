"""What an inline image really is, read from its first bytes, and whether a provider takes it."""

import binascii
import re
import struct
from typing import Literal, NamedTuple

from statebus import Block, ImageBlock, TextBlock
from statebus.formats._contents import IMAGE_SIGNATURES
from statebus.formats._foreign import standard_base64

#: How much base64 text is decoded. A JPEG's size comes after its metadata, which can be long.
_HEAD = 400_000
MANY_IMAGES = 20
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class ImageLimits(NamedTuple):
    """What a provider takes. ``measured`` says what its limit of ``megabytes`` applies to.

    ``side`` limits the pixels of the longer side, and ``side_among_many`` does so in a request with
    more than `MANY_IMAGES`.
    """

    megabytes: int
    measured: Literal["file", "base64", "url"]
    types: tuple[str, ...] = ("image/jpeg", "image/png", "image/gif", "image/webp")
    side: int | None = None
    side_among_many: int | None = None


def fitted(image: ImageBlock, limits: ImageLimits, what: str = "image") -> Block:
    """Return the image under its true media type, or a mark that says why it cannot be sent."""
    label, data = image.media_type, image.url if image.data is None else image.data
    if data is not None and data.startswith("data:"):
        header, _, data = data.partition(";base64,")
        label = header.removeprefix("data:").partition(";")[0]
    elif image.data is None or data is None:
        return image
    data = standard_base64(data)
    head = _first_bytes(data)
    found = (name for name, start in IMAGE_SIGNATURES.items() if re.match(start, head, re.DOTALL))
    media_type = next(found, str(label).lower().replace("/jpg", "/jpeg"))
    if not head:
        problem = "it holds no readable data"
    elif media_type not in limits.types:
        problem = f"this model cannot read {media_type:.60}"
    elif _size(media_type, data, limits.measured) > limits.megabytes << 20:
        problem = f"it is over this model's limit of {limits.megabytes} MB"
    elif limits.side and _longer_side(media_type, head) > limits.side:
        problem = f"it is over this model's limit of {limits.side:,} pixels a side"
    else:
        same = (media_type, data) == (image.media_type, image.data)
        return image if same else image.replace(url=None, media_type=media_type, data=data)
    return TextBlock(f"[{what} left out: {problem}]")


def _size(media_type: str, data: str, measured: str) -> int:
    if measured == "file":
        return len(data) * 3 // 4 - data.count("=", -2)
    return len(data) + (len(f"data:{media_type};base64,") if measured == "url" else 0)


def _first_bytes(data: str) -> bytes:
    """Return no bytes for text that is not base64."""
    start = data[:_HEAD].rstrip("=")
    try:
        return binascii.a2b_base64(start + "=" * (-len(start) % 4), strict_mode=True)
    except ValueError:
        return b""


def _longer_side(media_type: str, head: bytes) -> int:
    """Return 0 if the header does not say."""
    sides: tuple[int, ...] = ()
    try:
        if head[12:16] == b"IHDR":
            sides = struct.unpack_from(">II", head, 16)
        elif head.startswith(b"GIF8"):
            sides = struct.unpack_from("<HH", head, 6)
        elif media_type == "image/webp":
            sides = _webp_sides(head)
        elif media_type == "image/jpeg":
            sides = _jpeg_sides(head)
    except struct.error:
        pass
    return max(sides, default=0)


def _webp_sides(head: bytes) -> tuple[int, ...]:
    match head[12:16]:
        case b"VP8 ":
            return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", head, 26))
        case b"VP8L":
            (bits,) = struct.unpack_from("<I", head, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case b"VP8X":
            return tuple(int.from_bytes(head[at : at + 3], "little") + 1 for at in (24, 27))
    return ()


def _jpeg_sides(head: bytes) -> tuple[int, ...]:
    at = 2
    while True:
        lead, marker, length = struct.unpack_from(">BBH", head, at)
        if lead != 0xFF:
            return ()
        if marker in _JPEG_FRAMES:
            return struct.unpack_from(">HH", head, at + 5)
        at += 1 if marker == 0xFF else 2 + length
