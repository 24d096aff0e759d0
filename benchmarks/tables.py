"""A benchmark's result."""

import re
from dataclasses import dataclass, field, replace


@dataclass
class Table:
    title: str
    caption: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    failed: bool = False  # a row shows a wrong result

    def markdown(self) -> str:
        lines = self.columns, ["---"] * len(self.columns), *self.rows
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"## {self.title}\n\n{self.caption}\n\n{grid}"

    def put_in(self, page: str, hardware: str) -> str:
        """Replace this table in a page of results, or add it. It names hardware that differs."""
        is_usual = f"- Hardware: {hardware}\n" in page
        hardware = hardware.partition(";")[0]
        own = self if is_usual else replace(self, caption=f"{self.caption} On {hardware}.")
        old = re.compile(rf"^## {re.escape(self.title)}\n.*?\|\n(?!\|)", re.MULTILINE | re.DOTALL)
        text = own.markdown() + "\n"
        return old.sub(lambda _: text, page) if old.search(page) else f"{page}\n{text}"
