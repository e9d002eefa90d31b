"""What a package says of its input and outputs, in one form for both versions of the format."""

from dataclasses import dataclass
from typing import Any

from gpujobs.errors import InputError
from gpujobs.loaders.volumes.axes import SPACE

BATCH, CHANNEL, SINGLE = "B", "C", "1"
_OLD_IDS = {"b": "batch", "c": "channel", "t": "time", "i": "index"}


@dataclass(frozen=True)
class Axis:
    id: str
    letter: str
    """Z, Y, X, `BATCH`, `CHANNEL`, or `SINGLE` for any other axis, which gets the length 1."""
    least: int | None = None
    step: int = 0
    """It has the length `least` plus any multiple of this. An output's may follow the input's instead."""
    scale: float = 1.0
    offset: float = 0
    """Its length is then that of the input times `scale`, plus this."""
    halo: int = 0


@dataclass(frozen=True)
class Operation:
    name: str
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Tensor:
    id: str
    axes: tuple[Axis, ...]
    operations: tuple[Operation, ...]
    """With the casts that its type implies."""
    padding: dict[str, Any] | None = None
    test_file: str | None = None

    @property
    def letters(self) -> str:
        return "".join(axis.letter for axis in self.axes)

    @property
    def space(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.letter in SPACE)

    @property
    def channels(self) -> int | None:
        """None if it takes several numbers of them."""
        axis = self.axis(CHANNEL)
        return 1 if axis is None else None if axis.step else axis.least

    def axis(self, letter: str) -> Axis | None:
        return next((axis for axis in self.axes if axis.letter == letter), None)


def read_tensors(rdf: dict[str, Any], is_old: bool) -> tuple[Tensor, list[Tensor]]:
    first, *others = rdf["inputs"]
    if needed := [each.get("id") or each.get("name") for each in others if not each.get("optional")]:
        raise InputError(f"its second input, {needed[0]}, isn't supported: a model gets one image")
    if first.get("output_of"):
        raise InputError(
            f"its input is the output of {first['output_of']}, and chained models aren't supported"
        )
    if is_old:
        given = _old(first, "preprocessing", next(iter(rdf.get("test_inputs") or ()), None))
        outputs = [_old(each, "postprocessing", None, not place) for place, each in enumerate(rdf["outputs"])]
    else:
        given, outputs = _new(first, None), [_new(each, first) for each in rdf["outputs"]]
    if len(given.space) not in (2, 3):
        raise InputError(f"its input has {len(given.space)} axes in space, and only 2 or 3 are supported")
    for axis in given.axes:
        if axis.letter in (BATCH, SINGLE) and (axis.least or 1) > 1:
            raise InputError(f"its input's axis {axis.id}, of length {axis.least}, isn't supported")
    return given, outputs


def _cast(dtype: str) -> Operation:
    return Operation("ensure_dtype", {"dtype": dtype})


def _old(tensor: dict[str, Any], stage: str, test_file: str | None, is_first: bool = True) -> Tensor:
    shape, count = tensor["shape"], len(tensor["axes"])
    shape = shape if isinstance(shape, dict) else {"min": shape}
    columns = {"min": None, "step": 0, "scale": 1.0, "offset": 0}
    rows = zip(
        tensor["axes"],
        *(shape.get(name) or [default] * count for name, default in columns.items()),
        tensor.get("halo") or [0] * count,
        strict=True,
    )
    axes = tuple(
        Axis(
            _OLD_IDS.get(id, id),
            id.upper() if id in "bczyx" else SINGLE,
            least,
            step,
            scale,
            2 * offset,
            halo,
        )
        for id, least, step, scale, offset, halo in rows
    )
    operations = list(map(_old_operation, tensor.get(stage) or ()))
    # As in bioimageio.core, the stated type comes before the operations, and float32 after them.
    if operations or not is_first:
        operations.insert(0, _cast(tensor["data_type"]))
    return Tensor(str(tensor["name"]), axes, (*operations, _cast("float32")), test_file=test_file)


def _old_operation(entry: dict[str, Any]) -> Operation:
    name, kwargs = entry["name"], dict(entry.get("kwargs") or {})
    if name == "zero_mean_unit_variance" and kwargs.get("mode", "fixed") == "fixed":
        name = f"fixed_{name}"
    if (letters := kwargs.get("axes")) is not None:
        kwargs["axes"] = [_OLD_IDS.get(id, id) for id in letters]
        kwargs["axes"] += ["batch"] * (kwargs.get("mode") == "per_dataset")
        if {"z", "y", "x"} - set(letters) - {"z"}:  # which leaves an axis in space for a list of numbers
            kwargs["axis"] = "x or y"
    return Operation(name, kwargs)


def _new(tensor: dict[str, Any], given: dict[str, Any] | None) -> Tensor:
    """`given` is the input, if this is an output."""
    stage, data = "postprocessing" if given else "preprocessing", tensor.get("data") or {}
    cast = _cast((data[0] if isinstance(data, list) else data).get("type", "float32"))
    operations = [Operation(each["id"], each.get("kwargs") or {}) for each in tensor.get(stage) or ()]
    if not (given or (operations and operations[0].name == cast.name)):
        operations.insert(0, cast)
    if not (operations and operations[-1].name in (cast.name, "binarize")):
        operations.append(cast)
    return Tensor(
        str(tensor.get("id", "output" if given else "input")),
        tuple(_new_axis(axis, given or tensor, bool(given)) for axis in tensor["axes"]),
        tuple(operations),
        tensor.get("pad"),
        (tensor.get("test_tensor") or {}).get("source"),
    )


def _id_of(axis: dict[str, Any]) -> str:
    return str(axis.get("id", "x" if axis["type"] == "space" else axis["type"]))


def _new_axis(axis: dict[str, Any], given: dict[str, Any], is_output: bool) -> Axis:
    id, kind, size = _id_of(axis), axis["type"], axis.get("size")
    if kind == "channel":
        return Axis(id, CHANNEL, len(axis["channel_names"]))
    of_input = {_id_of(each): each for each in given["axes"]}
    followed = size.get("axis_id") if isinstance(size, dict) else None
    letter = {"batch": BATCH, "space": _letter(followed if is_output and followed else id, given)}.get(
        kind, SINGLE
    )
    if followed and is_output:
        scale = float(of_input[followed].get("scale", 1)) / float(axis.get("scale", 1))
        return Axis(id, letter, None, 0, scale, axis["size"].get("offset", 0), axis.get("halo", 0))
    if followed:
        raise InputError(f"its input's axis {id} takes its length from another, which isn't supported")
    least, step = (size.get("min", 1), size.get("step", 1)) if isinstance(size, dict) else (size, 0)
    return Axis(id, letter, least, step)


def _letter(id: str, given: dict[str, Any]) -> str:
    """Of one of the input's axes in space, which may have any names."""
    ids = [_id_of(axis) for axis in given["axes"] if axis["type"] == "space"]
    if id not in ids:
        return SINGLE
    usual = set(map(str.upper, ids)) == set(SPACE[-len(ids) :])
    return id.upper() if usual else SPACE[-len(ids) :][ids.index(id)]
