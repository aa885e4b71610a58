"""One result over another from the same run."""

import json
from dataclasses import asdict, dataclass

from benchmarks.tables import markdown
from benchmarks.timing import Result

MIB = 2**20


@dataclass(frozen=True)
class Ratio:
    case: str
    mode: str
    against: str
    result: Result
    base: Result

    @property
    def time(self) -> float:
        return self.result.seconds / self.base.seconds

    @property
    def memory(self) -> float | None:
        """None where memory is not measured."""
        return self.result.peak_bytes / self.base.peak_bytes if self.base.peak_bytes else None

    def record(self) -> dict[str, object]:
        return asdict(self) | {"time_ratio": self.time, "memory_ratio": self.memory}

    def cells(self) -> dict[str, str]:
        return {
            "Mode": self.mode,
            "Against": self.against,
            "Time": f"{self.time:.2f}",
            "Memory": f"{self.memory:.2f}" if self.memory else "",
            "ms": f"{self.result.seconds * 1e3:.0f} / {self.base.seconds * 1e3:.0f}",
            "MiB": f"{self.result.peak_bytes / MIB:.0f} / {self.base.peak_bytes / MIB:.0f}"
            if self.memory
            else "",
        }


def tables(ratios: list[Ratio]) -> str:
    cases = dict.fromkeys(ratio.case for ratio in ratios)
    return "\n\n".join(
        f"### {case}\n\n{markdown(ratio.cells() for ratio in ratios if ratio.case == case)}" for case in cases
    )


def show(ratios: list[Ratio], as_json: bool) -> None:
    print(json.dumps([ratio.record() for ratio in ratios], indent=2) if as_json else tables(ratios))
