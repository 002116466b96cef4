"""Shows a user's or a model's text as text, whatever characters it holds."""

import re

_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
# These add line breaks, changes of direction, and what neither UTF-8 nor an SVG file can hold.
_NOT_IN_A_LINE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_controls(text: str) -> str:
    """Control characters, but for tab and newline, become visible escapes."""
    return _CONTROLS.sub(_escape, text)


def one_line(text: object) -> str:
    """For a name or a path in a message, a table or a plot."""
    return _NOT_IN_A_LINE.sub(_escape, str(text))


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code <= 0xFF else f"\\u{code:04x}"
