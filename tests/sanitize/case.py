from typing import Callable, NamedTuple

TOOLS = ("racecheck", "synccheck", "initcheck", "memcheck")  # the slowest first


class Case(NamedTuple):
    """A few launches on a device, with no reference beside them, and the tools that apply to them."""

    function: Callable
    arguments: dict
    tools: tuple = TOOLS

    def run(self, device):
        self.function(device, **self.arguments)

    def __str__(self):
        return f"{self.function.__name__} {self.arguments}"
