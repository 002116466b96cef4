"""Two things that a tokenizer.model holds and that sentencepiece's API does not reach.

The library cannot say which pieces are user-defined, and cannot switch its normalizer off. Its
parser for the file needs the protobuf package, so this reads and writes the few fields itself.

A protobuf message is a run of fields. Each has a key, `number << 3 | wire type`, and then a value.
"""

import struct
from collections.abc import Iterator

# Field numbers, from sentencepiece_model.proto.
_MODEL_PIECES = 1
_MODEL_NORMALIZER_SPEC = 3
_PIECE_SCORE = 2
_PIECE_TYPE = 3
_SPEC_PRECOMPILED_CHARSMAP = 2
_SPEC_ADD_DUMMY_PREFIX = 3
_SPEC_REMOVE_EXTRA_WHITESPACES = 4

_USER_DEFINED = 4  # a piece's type
_ZERO_SCORE = struct.pack("<f", 0.0)

# Wire types.
_VARINT = 0
_SIZED = 2  # a length, and then that many bytes
_FIXED_SIZES = {1: 8, 5: 4}  # in bytes


def without_normalizer(model: bytes) -> bytes:
    """The same model, except that it maps no character, and neither adds nor removes a space."""
    spec = (
        _short_field(_SPEC_PRECOMPILED_CHARSMAP, b"")
        + _false_field(_SPEC_ADD_DUMMY_PREFIX)
        + _false_field(_SPEC_REMOVE_EXTRA_WHITESPACES)
    )
    # A message that occurs twice is merged field by field, and the later values win.
    return model + _short_field(_MODEL_NORMALIZER_SPEC, spec)


def user_defined_ids(model: bytes) -> list[int]:
    """The ids of the trainer's `user_defined_symbols`, to which it gives a score of zero."""
    pieces = (value for number, value in _fields(model) if number == _MODEL_PIECES)
    ids = []
    for i, piece in enumerate(pieces):
        if isinstance(piece, bytes) and _ZERO_SCORE in piece:  # this spares parsing most pieces
            fields = dict(_fields(piece))
            if fields.get(_PIECE_TYPE) == _USER_DEFINED and fields.get(_PIECE_SCORE) == _ZERO_SCORE:
                ids.append(i)
    return ids


def _short_field(number: int, value: bytes) -> bytes:
    """For a value of under 128 bytes, whose length fits in one byte."""
    return bytes([number << 3 | _SIZED, len(value)]) + value


def _false_field(number: int) -> bytes:
    return bytes([number << 3 | _VARINT, False])


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Each field's number and value."""
    position = 0
    while position < len(message):
        key, position = _read_varint(message, position)
        number, wire_type = divmod(key, 8)
        if wire_type == _VARINT:
            value, position = _read_varint(message, position)
            yield number, value
            continue
        if wire_type == _SIZED:
            size, position = _read_varint(message, position)
        else:
            size = _FIXED_SIZES[wire_type]
        yield number, message[position : position + size]
        position += size


def _read_varint(message: bytes, position: int) -> tuple[int, int]:
    """A number and the position after it. Each byte holds seven bits, the lowest ones first."""
    value = 0
    shift = 0
    while message[position] >= 0x80:  # the top bit says that another byte follows
        value |= (message[position] & 0x7F) << shift
        shift += 7
        position += 1
    return value | message[position] << shift, position + 1
