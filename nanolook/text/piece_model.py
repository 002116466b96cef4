"""Two things that a tokenizer.model holds and that sentencepiece's API does not reach.

The library cannot say which pieces are user-defined, and cannot switch its normalizer off. Its
parser for the file needs the protobuf package, so this handles the few fields itself.

A protobuf message is a run of fields. Each has a key, `number << 3 | wire type`, and then a value.
The field numbers are those of sentencepiece_model.proto.
"""

from collections.abc import Iterator
from io import BytesIO
from typing import Any

_PIECES = 1  # the number of the model's field that holds a piece
_USER_DEFINED = (3, 4)  # a piece's field `type`, with the value USER_DEFINED

# Append this to a model. A message that occurs twice is merged, and the later values win.
NO_NORMALIZER = (
    b"\x1a\x06"  # normalizer_spec, which has six bytes:
    b"\x12\x00"  # precompiled_charsmap is empty,
    b"\x18\x00"  # add_dummy_prefix is false,
    b"\x20\x00"  # and remove_extra_whitespaces is false.
)


def user_defined_ids(model: bytes) -> list[int]:
    pieces = (value for number, value in _fields(model) if number == _PIECES)
    return [i for i, piece in enumerate(pieces) if _USER_DEFINED in _fields(piece)]


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value."""
    stream = BytesIO(message)
    while key := _read_varint(stream):
        number, wire_type = divmod(key, 8)
        if wire_type == 0:  # an integer
            yield number, _read_varint(stream)
        elif wire_type == 2:  # a length, and then that many bytes
            yield number, stream.read(_read_varint(stream))
        else:  # a float of 64 or 32 bits
            yield number, stream.read(8 if wire_type == 1 else 4)


def _read_varint(stream: BytesIO) -> int:
    """Each byte holds seven bits, the lowest ones first. The end of the stream reads as 0."""
    byte = int.from_bytes(stream.read(1))
    if byte < 0x80:  # the top bit says that another byte follows
        return byte
    return (byte & 0x7F) | (_read_varint(stream) << 7)
