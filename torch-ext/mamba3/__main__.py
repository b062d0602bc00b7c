"""`python -m mamba3 script.py`: run a program that imports `mamba_ssm`, unedited, on this package."""

import argparse
import os
import sys

from ._layer.mixer import A_ACTIVATIONS
from ._mamba_ssm.alias import alias_mamba_ssm


def interpreter_options() -> list[str]:
    """What stood between `python` and `-m mamba3`, which may have been written `-um mamba3` or `-mmamba3`."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    switch = options.pop().removesuffix(str(__package__)) or options.pop()
    return options if switch == "-m" else [*options, switch.removesuffix("m")]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m mamba3",
        usage="%(prog)s [--A-activation NAME] (script | -m module | -c command) [arguments]",
        description="Run a Python program with mamba3 in the place of mamba_ssm and causal_conv1d.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--A-activation",
        choices=A_ACTIVATIONS,
        help="of Mamba3; weights from PyPI's mamba-ssm 2.3.2.post1 need softplus",
    )
    # Only what comes before the program is ours.
    arguments = sys.argv[1:]
    first = arguments[0] if arguments else ""
    count = 2 if first == "--A-activation" else int(first == "-h" or first.startswith("--"))
    options, program = parser.parse_args(arguments[:count]), arguments[count:]
    if not program:
        parser.error("expected a script, -m module or -c command")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("the alias reaches the program through PYTHONPATH and site, which -E, -I and -S switch off")
    alias_mamba_ssm(options.A_activation)
    # A new interpreter, so that the program is __main__ as ever and can set variables before torch is imported.
    os.execv(sys.executable, [sys.executable, *interpreter_options(), *program])


if __name__ == "__main__":
    main()
