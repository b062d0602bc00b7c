"""Run another package's command in a process that knows Mamba-3."""

import argparse
import sys
from importlib.metadata import entry_points


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mamba3_transformers", description=__doc__)
    parser.add_argument("command", help="such as transformers or lm_eval")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="go to the command")
    args = parser.parse_args()
    script = next(iter(entry_points(group="console_scripts", name=args.command)), None)
    if script is None:
        parser.error(f"no package in this environment has a command named {args.command}")
    sys.argv = [args.command, *args.arguments]
    sys.exit(script.load()())


if __name__ == "__main__":
    main()
