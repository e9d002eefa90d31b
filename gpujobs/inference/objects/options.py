"""What counts as an object, and where the results go. It is checked before any file is opened."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from gpujobs.errors import InputError, whole_number
from gpujobs.inference.uploads import Uploads
from gpujobs.log.stored import key_of

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


@dataclass(frozen=True)
class ObjectOptions:
    threshold: Any = None
    connectivity: int = 1
    min_size: int = 0
    min_distance: Any = None
    """Set for peaks."""
    channel: int | None = None
    block: Any = None
    labels: Any = None
    table: Any = None
    """These two are paths, or URLs until `on_disk`."""

    def __post_init__(self) -> None:
        if self.threshold is not None and (
            not isinstance(self.threshold, Real) or math.isnan(self.threshold)
        ):
            raise InputError(f"threshold must be a number, not {self.threshold!r}")
        for name, least in (("connectivity", 1), ("min_size", 0), ("channel", 0)):
            if (value := getattr(self, name)) is not None or name != "channel":
                object.__setattr__(self, name, whole_number(name, value, least))
        for name in ("min_distance", "block"):
            if (value := getattr(self, name)) is not None:
                numbers = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
                object.__setattr__(self, name, tuple(whole_number(name, each) for each in numbers))
        if self.min_distance and (self.min_size or self.connectivity != 1 or self.labels):
            raise InputError("peaks are positions, so they have no least size, no connectivity and no labels")
        if self.table and self.table.suffix.lower() not in TABLE_SUFFIXES:
            raise InputError(f"can't write the table {self.table.name}: end its name with .csv or .parquet")

    def if_wanted(self, instances: bool) -> "ObjectOptions | None":
        """For `infer`, which looks for objects only if they have somewhere to go."""
        if not (instances or self.table or self.labels or self == ObjectOptions()):
            raise InputError("the options for objects need --table (table=)")
        return self if instances or self.table or self.labels else None

    def on_disk(self, uploads: Uploads) -> "ObjectOptions":
        return replace(self, labels=uploads.on_disk(self.labels), table=uploads.on_disk(self.table))

    def key(self) -> str:
        """Its part of a run's fingerprint."""
        return key_of((self.threshold, self.connectivity, self.min_size, self.min_distance, self.channel))


def for_each_axis(name: str, numbers: tuple[int, ...], rank: int) -> tuple[int, ...]:
    if len(numbers) not in (1, rank):
        raise InputError(f"{name} must be one number, or one for each of the {rank} axes, not {numbers}")
    return numbers * (rank // len(numbers))
