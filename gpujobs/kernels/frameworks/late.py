"""Values that are read back from a GPU without making the host wait for it."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Late(Generic[T]):
    """`make()` gives the value once `event` has passed, or at once without one. Pickling waits for it."""

    def __init__(self, make: Callable[[], T], event: Any = None) -> None:
        self._event = event
        if event is None:
            self._value = make()
        else:
            self._make = make

    def ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def get(self) -> T:
        if self._event is not None:
            if not self.ready():
                self._event.synchronize()
            self._value, self._event = self._make(), None
        return self._value

    def __getstate__(self) -> dict[str, Any]:
        return {"_value": self.get(), "_event": None}
