"""bioimage.io packages with random weights, written without its libraries."""

import hashlib
import warnings
from pathlib import Path

import numpy as np
import torch
from ruamel.yaml import YAML

CODE = '''
import torch


class Net(torch.nn.Module):
    """It halves its input, so it takes only even lengths."""

    def __init__(self, rank: int, channels: int, last: bool = False, crop: int = 0, leak: float = 0.0):
        super().__init__()
        conv, up = (getattr(torch.nn, f"{name}{rank}d") for name in ("Conv", "ConvTranspose"))
        self.layers = torch.nn.Sequential(
            conv(channels, 4, 2, 2),
            torch.nn.LeakyReLU(leak),
            conv(4, 4, 3, padding=1),
            up(4, 4, 2, 2),
            conv(4, 2, 1 + 2 * crop),
        )
        self.last = last

    def forward(self, x):
        y = 10 * self.layers(x.movedim(x.ndim - 1, 1) if self.last else x)
        return y.movedim(1, y.ndim - 1) if self.last else y
'''


def network(**keywords):
    exec(CODE, names := {})
    torch.manual_seed(0)
    return names["Net"](**keywords).eval()


def operation(id, **kwargs):
    return {"id": id, "kwargs": kwargs} if kwargs else {"id": id}


def write_package(
    path="package",
    *,
    axes="bcyx",
    channels=1,
    before=(),
    after=(),
    halo=4,
    crop=0,
    size=(16, 2),
    weights="torchscript",
    old=False,
    given=(),
    output=(),
):
    """`size` is the least and the step. `given` and `output` replace entries of the two tensors."""
    path, space = Path(path), [letter for letter in axes if letter in "zyx"]
    path.mkdir(parents=True, exist_ok=True)
    keywords = {
        "rank": len(space),
        "channels": channels,
        "last": axes[-1] == "c",
        "crop": crop,
        "leak": 1e-06,
    }
    net = network(**keywords)
    shape = [{"b": 1, "c": channels}.get(letter, size[0] + 2 * size[1]) for letter in axes]
    example = torch.rand(shape) * 200
    np.save(path / "test_input.npy", example.numpy())
    np.save(path / "test_output.npy", net(example).detach().numpy())
    (path / "README.md").write_text("# Validation")
    entry = _save_weights(path, net, example, weights, axes if size[1] else "", keywords, old)
    rdf = {
        "type": "model",
        "name": "random weights",
        "description": "For tests.",
        "authors": [{"name": "gpujobs"}],
        "cite": [{"text": "gpujobs", "url": "https://example.org"}],
        "license": "MIT",
        "documentation": "README.md",
        "weights": {weights: entry},
    }
    tensors = (_old_tensors if old else _new_tensors)(axes, channels, size, halo, crop, before, after)
    tensors["inputs"][0] |= given
    tensors["outputs"][0] |= output
    write_rdf(path, rdf | tensors)
    return path


def write_rdf(path, rdf):
    YAML(typ="safe").dump(rdf, path / "rdf.yaml")


def edit_rdf(path, change):
    change(rdf := YAML(typ="safe").load(path / "rdf.yaml"))
    write_rdf(path, rdf)


def _save_weights(path, net, example, kind, free_axes, keywords, old):
    with warnings.catch_warnings(action="ignore"):
        if kind == "torchscript":
            torch.jit.trace(net, example).save(path / "weights.pt")
            return {"source": "weights.pt", "pytorch_version": "2.6"}
        if kind == "onnx":
            free = {"x": {place: letter for place, letter in enumerate(free_axes) if letter != "c"}}
            torch.onnx.export(
                net, example, path / "weights.onnx", input_names=["x"], dynamic_axes=free, dynamo=False
            )
            return {"source": "weights.onnx", "opset_version": 17}
    torch.save(net.state_dict(), path / "weights.pt")
    (path / "net.py").write_text(CODE)
    code = {"architecture": {"source": "net.py", "callable": "Net", "kwargs": keywords}}
    if old:
        digest = hashlib.sha256(CODE.encode()).hexdigest()
        code = {"architecture": "net.py:Net", "architecture_sha256": digest, "kwargs": keywords}
    return {"source": "weights.pt", "pytorch_version": "2.6", **code}


def _new_tensors(axes, channels, size, halo, crop, before, after):
    def axis(letter, count, space):
        names = [f"channel{number}" for number in range(count)]
        other = {"b": {"type": "batch"}, "c": {"type": "channel", "channel_names": names}}
        return other.get(letter) or {"type": "space", "id": letter, **space}

    def following(letter):
        return {"size": {"tensor_id": "raw", "axis_id": letter, "offset": -2 * crop}} | (
            {"halo": halo} if halo else {}
        )

    own = {"size": {"min": size[0], "step": size[1]} if size[1] else size[0]}
    given = {
        "id": "raw",
        "axes": [axis(letter, channels, own) for letter in axes],
        "preprocessing": list(before),
    }
    output = {"id": "map", "axes": [axis(a, 2, following(a)) for a in axes], "postprocessing": list(after)}
    return {
        "format_version": "0.5.9",
        "inputs": [given | {"test_tensor": {"source": "test_input.npy"}}],
        "outputs": [output | {"test_tensor": {"source": "test_output.npy"}}],
    }


def _old_tensors(axes, channels, size, halo, crop, before, after):
    def numbers(batch, channel, space):
        return [{"b": batch, "c": channel}.get(letter, space) for letter in axes]

    def named(operations):
        return [
            {"name": each["id"]} | ({"kwargs": each["kwargs"]} if "kwargs" in each else {})
            for each in operations
        ]

    common = {"axes": axes, "data_type": "float32"}
    least = numbers(1, channels, size[0])
    own = {"min": least, "step": numbers(0, 0, size[1])} if size[1] else least
    following = {"reference_tensor": "raw", "scale": numbers(1, 0, 1), "offset": numbers(0, 1, -crop)}
    output = {"name": "map", "shape": following, "halo": numbers(0, 0, halo), "postprocessing": named(after)}
    return {
        "format_version": "0.4.10",
        "timestamp": "2024-01-01T00:00:00",
        "test_inputs": ["test_input.npy"],
        "test_outputs": ["test_output.npy"],
        "inputs": [common | {"name": "raw", "shape": own, "preprocessing": named(before)}],
        "outputs": [common | output],
    }
