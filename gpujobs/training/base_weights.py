"""Which of a model's weights its checkpoints leave out: its base, which the script makes again."""

from gpujobs.errors import InputError
from gpujobs.kernels.frameworks.learner import Learner
from gpujobs.log.checkpoint import FROZEN, Checkpoint, other_base
from gpujobs.training.run_files import RunFiles

LARGE_SHARE, LARGE_BYTES = 0.9, 1 << 20
"""Other scripts have always had whole checkpoints, and keep them unless those are nearly all dead weight."""


def base_of(learner: Learner, save_frozen: bool | None, fine_tuning: bool) -> dict[str, str]:
    """The digests of the weights to leave out. `fine_tuning` is for keyword batches, and for a factory."""
    if save_frozen is None:
        frozen, total = learner.parameter_bytes()
        large = frozen >= max(LARGE_SHARE * total, LARGE_BYTES)
        save_frozen = not (2 * frozen > total if fine_tuning else large)
    return {} if save_frozen else learner.digests(set(learner.frozen_keys()))


def save_once(learner: Learner, base: dict[str, str], files: RunFiles) -> None:
    """So that the run's directory is the whole model, which a script that asked for nothing counts on."""
    weights = {key: value for key, value in learner.weights().items() if key in base}
    files.save(Checkpoint(weights, {"digests": base}), FROZEN)


def fits(checkpoint: Checkpoint, learner: Learner, run_dir: object) -> bool:
    """Whether the model has the checkpoint's base. If not, a run that has made a step is refused."""
    difference = other_base(checkpoint.base, learner.digests(checkpoint.base))
    if difference and checkpoint.state["standing"]["step"]:
        raise InputError(
            f"{run_dir} holds a run on another base of frozen weights ({difference}); build the model "
            "as before, choose another run directory, or start afresh, which deletes its checkpoints"
        )
    return not difference
