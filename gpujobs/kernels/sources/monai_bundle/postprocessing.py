"""A bundle's postprocessing: `Activations` and `AsDiscrete`, before and after the way back of `Invertd`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpujobs.errors import InputError
from gpujobs.kernels.postprocess import Postprocess
from gpujobs.kernels.sources.monai_bundle.entries import (
    Component,
    OneOf,
    UnsupportedError,
    flattened,
    known,
)
from gpujobs.kernels.sources.monai_bundle.intensities import FLOATS
from gpujobs.kernels.sources.monai_bundle.preprocessing import (
    CONVERSIONS,
    IMAGE,
    Preprocessing,
    check_conversion,
)

PREDICTION = "pred"
Operation = tuple[str, float]
"""softmax, sigmoid, argmax, threshold, round or one_hot, and its number if it has one."""
_SMOOTH = ("softmax", "sigmoid")
_ABOUT_FILES = (
    "meta_keys meta_key_postfix output_dir output_postfix output_ext dtype squeeze_end_dims data_root_dir "
    "separate_folder print_log output_format writer output_name_formatter folder_layout savepath_in_metadict"
)


@dataclass(frozen=True)
class BundlePostprocess(Postprocess):
    before: tuple[Operation, ...] = ()
    after: tuple[Operation, ...] = ()
    """Those on the model's grid, and those on the scan's."""
    discrete: bool = False
    """The result holds whole numbers."""

    def channels(self, classes: int) -> int:
        for name, number in (*self.before, *self.after):
            classes = {"argmax": 1, "one_hot": int(number)}.get(name, classes)
        return classes

    def dtype(self, classes: int) -> np.dtype[Any]:
        if not self.discrete:
            return np.dtype(self.stored or np.float32)
        return Postprocess("argmax", stored=self.stored).dtype(classes)

    def check(self, classes: int) -> None:
        self.dtype(classes)
        for name, number in (*self.before, *self.after):
            if name in ("softmax", "argmax") and classes == 1:
                raise InputError(f"the bundle takes the {name} of one channel; choose with --activation")
            if name == "one_hot" and classes > 1:
                raise InputError(f"the bundle's to_onehot needs one channel, and gets {classes}")
            classes = {"argmax": 1, "one_hot": int(number)}.get(name, classes)

    def before_resampling(self, xp: Any, scores: Any) -> Any:
        return _applied(xp, self.before, scores)

    def after_resampling(self, xp: Any, scores: Any, classes: int) -> Any:
        return Postprocess(stored=self.dtype(classes).name)(xp, _applied(xp, self.after, scores))

    def __call__(self, xp: Any, scores: Any, weight: Any = None) -> Any:
        with np.errstate(all="ignore"):
            values = self.before_resampling(xp, scores if weight is None else scores / weight)
            return self.after_resampling(xp, values, len(scores))


def _applied(xp: Any, operations: tuple[Operation, ...], values: Any) -> Any:
    for name, number in operations:
        if name == "threshold":
            values = values >= number
        elif name == "round":
            values = xp.rint(values)
        elif name == "one_hot":
            values = xp.concatenate([values == label for label in range(int(number))])
        else:
            values = Postprocess(name)(xp, values)
        values = xp.asarray(values, np.float32)
    return values


class Postprocessing:
    """With `chosen`, the caller's own activation, what can't be done is left out and named."""

    def __init__(self, transform: Any, preprocessing: Preprocessing, chosen: str | None) -> None:
        self._preprocessing = preprocessing
        self._operations: list[Operation] = []
        self._back: int | None = None
        """How many of them come before the way back."""
        self._saved: list[tuple[Operation, ...]] = []
        self._whole_numbers: Component | None = None
        self.order = 1
        """That of the interpolation on the way back."""
        self.notes: list[str] = []
        for each in flattened(transform):
            try:
                names = ("Activationsd", "AsDiscreted", "Invertd", "SaveImaged", *CONVERSIONS)
                if entry := known(each, *names).for_key(PREDICTION):
                    with entry.reading():
                        self._add(entry)
            except UnsupportedError as error:
                if chosen is None:
                    raise UnsupportedError(
                        f"{error}; to do without it, choose the result with --activation (activation=)"
                    ) from None
                self.notes.append(f"{error}, and is left out in favour of the activation {chosen}")
        self.postprocess = self._finished(chosen)

    def _add(self, entry: Component) -> None:
        if entry.name == "Activationsd":
            given = entry.take(sigmoid=False, softmax=False, other=OneOf(None), dim=OneOf(0))
            self._operations += [(name, 0) for name in ("sigmoid", "softmax") if getattr(given, name)]
        elif entry.name == "AsDiscreted":
            given = entry.take(
                "dtype",
                argmax=False,
                to_onehot=None,
                threshold=None,
                rounding=OneOf(None, "torchrounding"),
                dim=OneOf(0),
                keepdim=OneOf(True),
            )
            numbers = {"one_hot": given.to_onehot, "threshold": given.threshold}
            self._operations += [("argmax", 0)] * bool(given.argmax)
            self._operations += [(name, float(n)) for name, n in numbers.items() if n is not None]
            self._operations += [("round", 0)] * bool(given.rounding)
        elif entry.name == "Invertd":
            self._invert(entry)
        elif entry.name == "SaveImaged":
            self._save(entry)
        else:
            check_conversion(entry)

    def _invert(self, entry: Component) -> None:
        given = entry.take(
            "transform meta_keys orig_meta_keys meta_key_postfix to_tensor device",
            orig_keys=OneOf(None, IMAGE, PREDICTION),
            nearest_interp=True,
            post_func=OneOf(None),
        )
        if self._back is not None or self._saved:
            raise entry.refusal("after another Invertd, or after saving")
        if not self._preprocessing.is_undone_by(entry.args.get("transform")):
            raise entry.refusal("with another transform than the preprocessing")
        if given.orig_keys != IMAGE:
            raise entry.refusal(f"without orig_keys={IMAGE}")
        self._go_back(0 if given.nearest_interp else self._preprocessing.geometry.orders[0])

    def _go_back(self, order: int) -> None:
        self._back, self.order = len(self._operations), order

    def _save(self, entry: Component) -> None:
        given = entry.take(
            _ABOUT_FILES,
            resample=False,
            mode=OneOf("nearest", "bilinear"),
            padding_mode=OneOf("border"),
            scale=OneOf(None),
            output_dtype=None,
        )
        if given.resample and self._back is None:
            if self._preprocessing.geometry.foreground or self._preprocessing.geometry.zeros:
                raise entry.refusal("with resample=True, after cropping or padding with zeros")
            self._go_back(int(given.mode == "bilinear"))
        self._whole_numbers = None if given.output_dtype in FLOATS.values else entry
        self._saved.append(tuple(self._operations))

    def _finished(self, chosen: str | None) -> BundlePostprocess | None:
        operations = self._saved[-1] if self._saved else tuple(self._operations)
        geometry, names = self._preprocessing.geometry, [name for name, _ in operations]
        back = self._back
        if back is None or not geometry.spacing:  # scores come back before labels are chosen
            back, self.order = next((i for i, n in enumerate(names) if n not in _SMOOTH), len(names)), 1
        exact = [name for name in names[back if self.order else 0 :] if name != "round"]
        discrete = bool(exact) and exact[-1] not in _SMOOTH
        activation = names[-1] if names and names[-1] in _SMOOTH else None
        activation = "argmax" if discrete and names[-1] == "argmax" else activation
        if chosen is not None and (chosen != activation or set(names[:-1]) - set(_SMOOTH)):
            self.order = 1
            return None
        if self._whole_numbers and not discrete and chosen is None:
            dtype = self._whole_numbers.args["output_dtype"]
            raise self._whole_numbers.refusal(f"with output_dtype={dtype}, for a result that isn't labels")
        postprocess = BundlePostprocess(activation, before=operations[:back], after=operations[back:])
        self._add_notes(postprocess, operations[self._back :])
        return replace(postprocess, discrete=discrete)

    def _add_notes(self, postprocess: BundlePostprocess, last: tuple[Operation, ...]) -> None:
        """Where the result isn't the file that MONAI writes, which applies `last` after its way back."""
        geometry = self._preprocessing.geometry
        if len(set(self._saved)) > 1:
            self.notes.append("the bundle saves several results, and this is the last")
        if self._back is None:
            if geometry.spacing or geometry.foreground:
                self.notes.append(
                    "the bundle leaves its result on the model's grid; this one is on the scan's"
                )
            return
        if self._preprocessing.has("NormalizeIntensityd") and postprocess.after[-1:] != (("argmax", 0),):
            self.notes.append(
                "the bundle's Invertd brings back only the grid; MONAI 1.6 would also scale the result "
                "by the scan's intensities, to undo NormalizeIntensityd"
            )
        if geometry.foreground and _applied(np, last, np.zeros((2, 1), np.float32)).any():
            self.notes.append(
                "outside the foreground, where the model saw nothing, the result may be 0; "
                "MONAI postprocesses scores of 0 there"
            )
