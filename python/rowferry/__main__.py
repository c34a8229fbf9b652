"""The `rowferry` command."""

import signal
import sys

from . import _native


def main() -> int:
    # The command never returns to Python's handler, so that would swallow Ctrl-C.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv[1:], [sys.executable, "-P", "-m", "rowferry"])


if __name__ == "__main__":
    sys.exit(main())
