"""What `check` returns."""

import dataclasses
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

_STYLES = {"passed": "green", "failed": "bold red", "predicted": "yellow", "not applicable": "dim"}
_MOST_NAMES = 12  # to print for one cause


@dataclass(frozen=True)
class Result:
    """What came of one mode on one device, in a `Report`.

    Example:
        >>> result = bs.check(nn.Tanh(), torch.randn(4, 3)).results[0]
        >>> result.mode, result.device, result.status
        ('backward in train mode', 'cpu', 'passed')

    Attributes:
        mode: such as `"double backward"`.
        device: `"cpu"` or `"cuda"`; or `"any"`, for a part that every mode skipped.
        status: "predicted" is a failure that the model would meet on a GPU, where there is none.
        module: where a failure lies, such as `model.encoder.rnn (LSTM)`; or what was skipped.
        cause: of a failure; else why the mode does not apply, or what its pass rests on.
        fix: what to change, for a failure.
    """

    mode: str
    device: str
    status: Literal["passed", "failed", "predicted", "not applicable", "skipped"]
    module: str = ""
    cause: str = ""
    fix: str = ""


@dataclass(frozen=True, repr=False)
class Report:
    """The results of `check`. It prints as a table, and is true if it is `ok`.

    Example:
        >>> report = bs.check(nn.Linear(3, 2).requires_grad_(False), torch.randn(4, 3))
        >>> report.ok, [each.module for each in report.skipped]
        (True, ['model.weight', 'model.bias'])

    Attributes:
        results: one for each mode and device.
        skipped: the parameters, inputs and other parts that modes left unchecked, and why.
    """

    results: tuple[Result, ...]
    skipped: tuple[Result, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether nothing failed. Predictions and what was skipped do not count."""
        return not self.failures

    @property
    def failures(self) -> list[Result]:
        """The results that failed on this machine."""
        return [each for each in self.results if each.status == "failed"]

    @property
    def predicted(self) -> list[Result]:
        """The failures that cuDNN would add on a GPU."""
        return [each for each in self.results if each.status == "predicted"]

    def to_json(self) -> str:
        """Return an object with `ok`, and lists: `failures`, `predicted`, `skipped`, `results`."""
        lists = "failures", "predicted", "skipped", "results"
        rows = {name: list(map(dataclasses.asdict, getattr(self, name))) for name in lists}
        return json.dumps({"ok": self.ok, **rows}, indent=2)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=100, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).strip("\n")

    def __rich_console__(self, console: Console, options: object) -> Iterator[RenderableType]:
        table = Table("mode", "device", "result", "", box=box.SIMPLE_HEAD)
        for each in self.results:
            status = Text(each.status, _STYLES[each.status])
            table.add_row(each.mode, each.device, status, Text(each.module or each.cause))
        for column in table.columns[:3]:
            column.no_wrap = True
        yield table
        alike: dict[Result, list[str]] = {}
        for each in *self.failures, *self.predicted:
            alike.setdefault(dataclasses.replace(each, mode=""), []).append(each.mode)
        for each, modes in alike.items():
            yield Text(f"{'; '.join(modes)} on {each.device}: {each.status}", _STYLES[each.status])
            details = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
            for name in "module", "cause", "fix":
                details.add_row(name, Text(getattr(each, name)))
            yield from (details, "")
        yield from self._skipped_by_cause()
        passed = sum(each.status == "passed" for each in self.results)
        more = f", {len(self.predicted)} predicted to fail on a GPU" if self.predicted else ""
        if count := sum(each.status == "not applicable" for each in self.results):
            more += f", {count} not applicable"
        if count := len({each.module for each in self.skipped}):
            more += f"; {count} {'part' if count == 1 else 'parts'} skipped"
        yield Text(f"{passed} passed, {len(self.failures)} failed{more}", "bold")

    def _skipped_by_cause(self) -> Iterator[RenderableType]:
        for cause in dict.fromkeys(each.cause for each in self.skipped):
            alike = [each for each in self.skipped if each.cause == cause]
            names = list(dict.fromkeys(each.module for each in alike))
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            yield Text(f"skipped: {', '.join(names[:_MOST_NAMES])}{more}", "yellow")
            details = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
            details.add_row("in", Text("; ".join(dict.fromkeys(each.mode for each in alike))))
            details.add_row("cause", Text(cause))
            yield from (details, "")
