"""Where in a volume the model is applied: over a grid of windows or tiles, or at points."""

from dataclasses import replace
from typing import Any

from gpujobs.inference.domains.base import Domain as Domain
from gpujobs.inference.domains.grid import GridDomain
from gpujobs.inference.domains.points import PointDomain
from gpujobs.inference.options import InferOptions
from gpujobs.inference.tiling import Points
from gpujobs.kernels.sources.recipe import Recipe
from gpujobs.kernels.sources.resolve import ResolvedModel
from gpujobs.loaders.volumes import open_volume
from gpujobs.loaders.volumes.listing import is_path


def open_domain(
    source: Any, options: InferOptions, model: ResolvedModel, *, among_many: bool = False
) -> Domain:
    """Check the options against the volume's header, which needs no worker.

    One table may hold the positions of many volumes, so a volume `among_many` may have none.
    """
    recipe = model.description
    guess = recipe.axes_of if isinstance(recipe, Recipe) else None
    volume = open_volume(source, axes=options.axes, dataset=options.dataset, stack=options.stack, guess=guess)
    if options.stack and is_path(options.mask):
        options = replace(options, mask=open_volume(options.mask, stack=True))
    if isinstance(options.tiling, Points):
        return PointDomain(volume, options, model, options.tiling, required=not among_many)
    return GridDomain(volume, options, model)
