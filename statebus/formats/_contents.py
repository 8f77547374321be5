"""What a file really holds, read from its bytes."""

import codecs
import re
from contextlib import suppress

from statebus._encoding import encoding_of
from statebus._media import essence, kind_of

PDF = "application/pdf"
_IMAGES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
    "image/heic": rb"....ftyphe[iv]",
    "image/heif": rb"....ftypm[is]f1",
    "image/avif": rb"....ftypavi",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
}
#: How the files begin that are found labelled as images, rightly or wrongly.
IMAGE_SIGNATURES = _IMAGES | {PDF: rb"%PDF", "text or markup": rb"\s*(<[?!a-zA-Z]|\{\s*\")"}
_SIGNATURES = _IMAGES | {
    PDF: rb"\s*%PDF-",
    "audio/wav": rb"RIFF....WAVE",
    "audio/mp3": rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "audio/aac": rb"\xff[\xf1\xf9]",
    "audio/flac": rb"fLaC",
    "audio/ogg": rb"OggS",
    "audio/aiff": rb"FORM....AIF",
    "audio/mp4": rb"....ftypM4A",
    "video/quicktime": rb"....ftypqt",
    "video/3gpp": rb"....ftyp3g",
    "video/mp4": rb"....ftyp",
    "video/webm": rb"\x1aE\xdf\xa3.{0,60}webm",
    "video/mpeg": rb"\0\0\x01[\xba\xb3]",
    "video/avi": rb"RIFF....AVI ",
    "video/x-flv": rb"FLV\x01",
    "video/wmv": rb"0&\xb2u",
}
#: What a file has near its end, unless it was cut off.
_ENDINGS = {"image/png": b"IEND", "image/jpeg": b"\xff\xd9", PDF: b"%%EOF"}
_ENCRYPTED = re.compile(rb"/Encrypt\s*(\d+\s+\d+\s+R|<<)")
_CHARSET = re.compile(r';\s*charset="?([\w-]+)', re.IGNORECASE)
#: ASCII is part of UTF-8. No file is in the others, and Punycode takes quadratic time to decode.
_READ_AS_UTF_8 = ("ascii", "idna", "punycode", "unicode-escape", "raw-unicode-escape")


def type_of(data: bytes, label: str) -> str | None:
    """Return the media type of an image, a PDF, audio or video."""
    found = next((n for n, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)
    if found in ("video/mp4", "video/webm") and kind_of(label) == "audio":
        return found.replace("video", "audio")  # These containers hold either.
    return found


def fault_in(data: bytes, media_type: str) -> str | None:
    """Say why no model could open a file, as far as that shows without parsing it."""
    is_short = data.startswith(b"RIFF") and int.from_bytes(data[4:8], "little") > len(data)
    if data.rfind(_ENDINGS.get(media_type, b"")) < 0 or (is_short and media_type == "image/webp"):
        return "it is incomplete"
    return "it is encrypted" if media_type == PDF and _ENCRYPTED.search(data) else None


def text_in(data: bytes, label: str) -> str | None:
    """Return a file's text, or None if it is not text. A few stray bytes do not spoil it."""
    encoding = encoding_of(data, is_json=essence(label).endswith("json"))
    if encoding == "utf-8":
        encoding = _charset_in(label)
    text = data.decode(encoding, "replace")
    stray = text.count("\ufffd")
    if "\0" in text or stray * 3 > len(text):
        return None
    if stray and encoding == "utf-8" and is_windows_1252(data):
        return data.decode("cp1252", "replace")
    return text


def is_windows_1252(data: bytes) -> bool:
    """Tell text in Windows-1252 from damaged UTF-8, which still has some multi-byte characters."""
    return data.decode(errors="ignore").isascii()


def _charset_in(label: str) -> str:
    """Return the encoding that a media type names, or else UTF-8."""
    if charset := _CHARSET.search(label):
        with suppress(LookupError, ValueError):
            "".encode(charset[1])  # Refuses codecs that are not for text, such as "zip".
            if (name := codecs.lookup(charset[1]).name) not in _READ_AS_UTF_8:
                return name
    return "utf-8"
