"""Condenses the output of `ptxas -v` to a line per kernel."""

from __future__ import annotations

import re

from .toolchain import output_of

_KERNEL = re.compile(
    r"Compiling entry function '(?P<symbol>[^']+)' for '(?P<architecture>\w+)'"
    r".*?(?P<stack>\d+) bytes stack frame, (?P<stores>\d+) bytes spill stores, (?P<loads>\d+) bytes spill loads"
    r".*?Used (?P<registers>\d+) registers(?:[^\n]*?(?P<shared>\d+) bytes smem)?",
    re.S,
)
# Other "info" lines are kept: that is the level at which ptxas reports serialised wgmma and an ignored setmaxnreg.
_ROUTINE_LINE = re.compile(
    r"ptxas info\s*: (\d+ bytes gmem|Compiling entry|Function properties|Used \d+|Compile time)"
    r"|\s*\d+ bytes stack frame"
)


def summarise(log: str) -> list[str]:
    """The compiler's warnings and remarks, then each kernel's registers, spills and static shared memory."""
    lines = [line for line in log.splitlines() if line.strip() and not _ROUTINE_LINE.match(line)]
    for kernel in _KERNEL.finditer(log):
        name = output_of("c++filt", "--no-params", kernel["symbol"]).strip()
        lines.append(
            f"{kernel['architecture']}: {kernel['registers']:>3} registers, "
            f"spills {kernel['stores']} B stored {kernel['loads']} B loaded, "
            f"stack {kernel['stack']} B, static shared {kernel['shared'] or 0} B: {name}"
        )
    return lines
