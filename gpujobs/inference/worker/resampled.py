"""Joins on a model's grid of another voxel size. Scores go back to the scan's before labels are chosen."""

from typing import Any, cast

import numpy as np

from gpujobs.inference.planning.plan import FINISHED, Join
from gpujobs.inference.worker.blocks import GridContext, assembled
from gpujobs.loaders.volumes.boxes import Box, extent, overlap, within
from gpujobs.loaders.volumes.resampling import pieces

_ON_A_GPU = 16
"""Pieces are so much larger there, to save launches."""


class ResampledContext(GridContext):
    """Its blocks and seams finish only the blended scores. Each join has a margin of its neighbours'."""

    def finished(self, xp: Any, sums: Any) -> list[Any]:
        with np.errstate(all="ignore"):  # what a mask ruled out has no weight
            return [
                self.postprocess.before_resampling(xp, scores if weight is None else scores / weight)
                for scores, weight, _ in self._heads(sums)
            ]

    def joined(self, xp: Any, join: Join, totals: dict[int, list[Any]]) -> dict[int, list[Any]]:
        parts, box = super().joined(xp, join, totals), self._written(join)
        if not (parts and all(extent(box))):
            return {}
        have = tuple(
            slice(max(0, part.start - margin), part.stop)
            for part, margin in zip(cast(Box, join.place), self.grid.margin, strict=True)
        )
        scores = (assembled(xp, have, join, parts, head) for head in range(len(self.writers)))
        return {FINISHED: [self._brought_back(xp, each, head, have, box) for head, each in enumerate(scores)]}

    def write(self, join: Join, parts: dict[int, list[np.ndarray]]) -> None:
        if parts:
            self._store(self._written(join), parts[FINISHED], join.time)

    def _written(self, join: Join) -> Box:
        return overlap(self.grid.back.ending_in(cast(Box, join.place)), self.turned_region)

    def _brought_back(self, xp: Any, scores: Any, head: int, have: Box, box: Box) -> Any:
        """Piece by piece, so that the classes' scores never take the scan's finer grid all at once."""
        whole, (_, (classes,)) = self.layout.whole_dtypes[head], self.layout.heads[head]
        postprocess = self.postprocess.for_output(whole)
        back = self.grid.back.nearest() if whole else self.grid.back
        result = xp.empty((postprocess.channels(classes), *extent(box)), postprocess.dtype(classes))
        with np.errstate(all="ignore"):
            for piece in pieces(box, 4 * classes / (_ON_A_GPU if self.layout.on_gpu else 1)):
                result[:, *within(piece, box)] = postprocess.after_resampling(
                    xp, back(xp, scores, have, piece), classes
                )
        return result
