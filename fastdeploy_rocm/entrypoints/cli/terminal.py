"""What the commands read and print."""

import signal
import sys
from collections.abc import Iterator

# A model must not be able to drive the terminal with escape sequences.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - set(b"\t\n"))


def show(text: str) -> None:
    text = text.translate(_CONTROLS) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def notify(message: str) -> None:
    print("fastdeploy:", message.translate(_CONTROLS), file=sys.stderr, flush=True)


def report(error: BaseException) -> None:
    message = "too little memory" if isinstance(error, MemoryError) else str(error)
    print("fastdeploy: error:", " ".join(message.split()).translate(_CONTROLS), file=sys.stderr)


def _ask() -> str:
    """readline puts the terminal back only if Ctrl-C reaches it as an exception."""
    action = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return input("> ")
    except KeyboardInterrupt:
        print()
        raise SystemExit(128 + signal.SIGINT) from None
    except EOFError:
        print()
        raise
    finally:
        signal.signal(signal.SIGINT, action)


def read_prompts() -> Iterator[str]:
    """The lines of standard input that are not blank."""
    interactive = sys.stdin.isatty()
    if interactive:
        import readline  # noqa: F401  (gives input() editing, history and lines of any length)

        print("Type a message and press Enter. Ctrl-D or Ctrl-C quits.", file=sys.stderr)
    else:
        # A line with invalid bytes is then refused by itself, as a prompt.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
    while True:
        try:
            line = _ask() if interactive else input()
        except EOFError:
            return
        if line.strip():
            yield line
