"""A decoding plugin for pydicom, through imagecodecs.

Of pydicom's own plugins for lossless JPEG, one is under the GPL, and the other aborts the process on some
damaged files.
"""

from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels import get_decoder

PLUGIN = "gpujobs"
_DECODERS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, imagecodecs.jpeg8_decode),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys(
        (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
        imagecodecs.jpeg2k_decode,
    ),
}


def plugin_for(syntax: Any, samples: int) -> str:
    """The name to give pydicom. It needs none for uncompressed and RLE data."""
    if samples > 1 and syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit):
        return "pillow"  # which knows the ways in which such files misstate their colour space
    if not is_available(syntax):
        return ""
    if PLUGIN not in (decoder := get_decoder(syntax)).available_plugins:
        decoder.add_plugin(PLUGIN, (__name__, decode_frame.__name__))
    return PLUGIN


def is_available(syntax: str) -> bool:
    return syntax in _DECODERS


def decode_frame(data: bytes, runner: Any) -> bytes:
    syntax = runner.transfer_syntax
    # pydicom converts colours itself, as the header says.
    unconverted = syntax in uid.JPEGTransferSyntaxes and runner.samples_per_pixel > 1
    colours = {"colorspace": "RGB", "outcolorspace": "RGB"} if unconverted else {}
    values = _DECODERS[syntax](data, **colours)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    runner.set_option("planar_configuration", 0)
    if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # JPEG 2000 undoes these by itself
        runner.set_option("photometric_interpretation", "RGB")
    return values.tobytes()
