"""Dynamic loss scaling, for float16."""

from typing import Any

INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


class LossScale:
    """Keeps small gradients from vanishing in float16. It is a power of two, so taking it off is exact."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._good_steps: Any = 0
        self.value: Any = INITIAL_SCALE if enabled else 1.0

    def remove_from(self, gradients: Any) -> None:
        if self.enabled:
            gradients /= self.value

    def accepts(self, gradients: Any, xp: Any) -> bool:
        """Whether to make this update. After an overflow it is skipped, and the scale is halved."""
        if not self.enabled:
            return True
        finite = bool(xp.isfinite(gradients).all())
        self._good_steps = self._good_steps + 1 if finite else 0
        if not finite:
            self.value /= 2
        elif self._good_steps % GROWTH_INTERVAL == 0:
            self.value *= 2
        return finite

    def accepts_on_gpu(self, gradients: Any, xp: Any) -> Any:
        """The same, but the answer stays on the GPU, and so from now on does the scale."""
        finite = xp.isfinite(gradients).all()
        self._good_steps = (self._good_steps + 1) * finite
        grows = self._good_steps % GROWTH_INTERVAL == 0
        self.value = self.value * xp.where(finite, grows.float() + 1, 0.5)
        return finite

    def state(self) -> tuple[float, int] | None:
        return (float(self.value), int(self._good_steps)) if self.enabled else None

    def load(self, state: tuple[float, int] | None) -> None:
        if self.enabled and state:
            self.value, self._good_steps = state
