"""A user's mistake becomes one line on stderr, with no traceback."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import NoReturn

from nanolook.escaping import escape_controls, one_line

KILLED_BY = 128  # a shell reports a killed process as this plus the signal's number


class UserError(ValueError, argparse.ArgumentTypeError):
    """Bad input. The message names the cause and what to do, and argparse passes it on."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def notice(message: str) -> None:
    print(escape_controls(message), file=sys.stderr, flush=True)


@cache
def notice_once(message: str) -> None:
    notice(message)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Puts the name of a file or a line before any UserError raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


@contextmanager
def parsing(path: object, hint: str = "fetch it again") -> Iterator[None]:
    """Reports any error of a file's parser as a damaged file. Keep all other code outside it."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # a panic in a Rust library is not an Exception
        raise UserError(f"{path} is truncated or damaged ({first_line(error)}); {hint}") from None


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {one_line(message)} (see --help)\n")

    def given(self, args: argparse.Namespace, flags: str) -> str:
        """Lists those of the space-separated `flags` that are not at their defaults."""
        names = {flag: flag.removeprefix("--").replace("-", "_") for flag in flags.split()}
        return ", ".join(f for f, n in names.items() if getattr(args, n) != self.get_default(n))

    def refuse_unused(self, args: argparse.Namespace, flags: str, why: str) -> None:
        """For flags that would be ignored, where the result would not be the one asked for."""
        given = self.given(args, flags)
        require(not given, f"{given}: {why}")

    def note_unused(self, args: argparse.Namespace, flags: str, why: str) -> None:
        """For flags that would be ignored, where the result is still the one that was asked for."""
        if given := self.given(args, flags):
            notice(f"note: {given}: no effect {why}")


def command(main: Callable[[list[str] | None], None]) -> Callable[..., None]:
    """Decorates a script's main(): UTF-8 under any locale, and errors as one line."""

    @wraps(main)
    def guarded(argv: list[str] | None = None) -> None:
        if argv is None and sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
            # Only at start-up can Python be told that arguments and paths are UTF-8.
            os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
        sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115 (print would use stdout)
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure") and stream.encoding.lower() != "utf-8":
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        try:
            require(sys.stdout, f"standard output is closed; to discard it, use > {os.devnull}")
            main(argv)
            sys.stdout.flush()
        except BrokenPipeError:
            _discard_output()
            sys.exit(KILLED_BY + signal.SIGPIPE)
        except KeyboardInterrupt:
            sys.exit(KILLED_BY + signal.SIGINT)
        except (UserError, OSError) as error:
            try:
                print(end="", flush=True)
            except OSError:  # it was the output that failed
                _discard_output()
            sys.exit(f"error: {one_line(error)}")

    return guarded


def _discard_output() -> None:
    """Python flushes stdout again at exit, and would complain a second time."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
