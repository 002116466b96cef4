"""A user's mistake becomes one line on stderr, with no traceback."""

import argparse
import os
import signal
import sys
from functools import cache, wraps
from typing import NoReturn, Protocol

KILLED_BY = 128  # plus a signal's number is the exit code that shells give for it


class UserError(ValueError):
    """Bad input. The message names the cause and what to do."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@cache
def notice_once(message: str) -> None:
    notice(message)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


class Main(Protocol):
    def __call__(self, argv: list[str] | None = None) -> None: ...


def command(main: Main) -> Main:
    """Decorates a script's main(): UTF-8 under any locale, and errors as one line."""

    @wraps(main)
    def guarded(argv: list[str] | None = None) -> None:
        if argv is None and sys.getfilesystemencoding() != "utf-8" and "utf8" not in sys._xoptions:
            # Only at start-up can Python be told that arguments and paths are UTF-8.
            os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure") and stream.encoding.lower() != "utf-8":
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        try:
            main(argv)
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes stdout again at exit
            sys.exit(KILLED_BY + signal.SIGPIPE)
        except KeyboardInterrupt:
            sys.exit(KILLED_BY + signal.SIGINT)
        except (UserError, OSError) as error:
            sys.exit(f"error: {first_line(error)}")

    return guarded
