"""Small real files, and blocks that hold them."""

import io
import wave

from PIL import Image

from statebus import FileBlock


def picture(kind):
    Image.new("RGB", (4, 4)).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def _silence():
    with wave.open(buffer := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(160))
    return buffer.getvalue()


PNG, PDF, WAV = picture("png"), picture("pdf"), _silence()
MP4 = b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom"


def loaded(data, media_type, name="a", **options):
    return FileBlock("f1", media_type=media_type, name=name, size=len(data), data=data, **options)


def stored(size, media_type="application/pdf", name="a"):
    return FileBlock("f1", media_type=media_type, name=name, size=size)
