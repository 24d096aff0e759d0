"""A benchmark's result."""

from dataclasses import dataclass, field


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
