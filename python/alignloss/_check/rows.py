"""The rows of the report's table."""

from __future__ import annotations

import dataclasses

# Starts a row on its way between processes, among whatever a framework prints.
MARK = "alignloss row: "
_LAYOUT = "{:22}{:16}{:14}{:>8}{:>9}{:>10}  {}"
HEADER = _LAYOUT.format("through", "device", "losses", "error", "ours ms", "stock ms", "result")


@dataclasses.dataclass(frozen=True)
class Row:
    through: str
    device: str
    result: str  # "ok", or starts with "not run", "WRONG" or "FAILED".
    losses: str = ""
    error: float | None = None
    our_milliseconds: float | None = None
    stock_milliseconds: float | None = None

    @property
    def has_run(self) -> bool:
        return not self.result.startswith("not run")

    @property
    def has_failed(self) -> bool:
        return self.has_run and self.result != "ok"

    def __str__(self) -> str:
        if self.error is None:
            return f"{self.through:22}{self.device:16}{self.result}"
        times = (self.our_milliseconds, self.stock_milliseconds)
        figures = (f"{self.error:.0e}", *("" if ms is None else f"{ms:.3f}" for ms in times))
        return _LAYOUT.format(self.through, self.device, self.losses, *figures, self.result)
