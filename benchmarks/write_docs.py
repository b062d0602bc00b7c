"""Write the recorded results into the performance page, the README and its chart. It needs no GPU.

python benchmarks/write_docs.py
"""

import re
from pathlib import Path

from chart import write_chart
from tables import BLOCKS

ROOT = Path(__file__).resolve().parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
PLACE = re.compile(r"<!-- recorded: (\w+) -->\n.*?<!-- end -->", re.S)


def with_figures(text: str) -> str:
    return PLACE.sub(lambda place: f"<!-- recorded: {place[1]} -->\n\n{BLOCKS[place[1]]()}\n\n<!-- end -->", text)


def main() -> None:
    for page in PAGES:
        page.write_text(with_figures(page.read_text(encoding="utf-8")), encoding="utf-8")
    write_chart()


if __name__ == "__main__":
    main()
