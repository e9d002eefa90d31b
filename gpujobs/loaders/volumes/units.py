"""Units of length and time. Ours are spelt as in OME-Zarr; the `NAMES` are what other files call them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpujobs.log.stored import Keyed

METRES = {"nanometer": 1e-9, "micrometer": 1e-6, "millimeter": 1e-3, "centimeter": 1e-2, "meter": 1.0}
METRES |= {"picometer": 1e-12, "angstrom": 1e-10, "inch": 0.0254, "kilometer": 1e3}
SECONDS = {"nanosecond": 1e-9, "microsecond": 1e-6, "millisecond": 1e-3, "second": 1.0}
SECONDS |= {"minute": 60.0, "hour": 3600.0, "day": 86400.0}


LENGTH_SYMBOLS = {
    "nanometer": "nm",
    "micrometer": "\u00b5m",
    "millimeter": "mm",
    "centimeter": "cm",
    "meter": "m",
}
LENGTH_NAMES = (
    {symbol: unit for unit, symbol in LENGTH_SYMBOLS.items()}
    | {unit + ending: unit for unit in METRES for ending in ("", "s")}
    | {"metre": "meter", "metres": "meter"}
    | dict.fromkeys(["um", "micron", "microns", "\u03bcm", "\\u00B5m"], "micrometer")
    | dict.fromkeys(["\u00c5", "\u212b", "\\u00C5"], "angstrom")
    | {"pm": "picometer", "in": "inch", "inches": "inch", "km": "kilometer"}
)
TIME_SYMBOLS = dict(zip(SECONDS, ["ns", "\u00b5s", "ms", "s", "min", "h", "d"], strict=True))
TIME_NAMES = (
    {symbol: unit for unit, symbol in TIME_SYMBOLS.items()}
    | {unit + ending: unit for unit in SECONDS for ending in ("", "s")}
    | dict.fromkeys(["us", "usec", "\\u00B5s"], "microsecond")
    | {"msec": "millisecond", "sec": "second", "hr": "hour"}
)


def millimetres(unit: str | None) -> float:
    """In one `unit`. Scanners' formats take an unknown one for the millimetre."""
    return float(ratio(unit, "millimeter"))


def ratio(own: str | None, unit: str | None, table: Mapping[Any, float] = METRES) -> float:
    """How many of `unit` make one of `own`. It is 1 unless both are known."""
    return table[own] / table[unit] if own in table and unit in table else 1


@dataclass(frozen=True)
class Timing(Keyed):
    """The time between frames and that of the first."""

    KEY = "Timing(step, start, unit)"

    step: float
    start: float = 0.0
    unit: str | None = None

    @classmethod
    def checked(cls, step: float, start: float, unit: str | None) -> "Timing | None":
        """None for what is no step, or is only a format's default."""
        if not (0 < step < math.inf and math.isfinite(start)) or (step, start, unit) == (1, 0, None):
            return None
        return cls(float(step), float(start), unit)

    def in_seconds(self) -> tuple[float, float]:
        """The step and the start. An unknown unit is taken for the second."""
        factor = SECONDS.get(self.unit or "", 1.0)
        return self.step * factor, self.start * factor
