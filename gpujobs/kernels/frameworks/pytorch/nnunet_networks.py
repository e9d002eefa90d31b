"""nnU-Net's networks, built by its own library."""

import pydoc
from collections.abc import Mapping
from typing import Any

from gpujobs.errors import InputError, require
from gpujobs.kernels.sources.nnunet.network import LIBRARY, Network


def build(network: Network, weights: Mapping[str, Any]) -> Any:
    require(LIBRARY, "nnunet", "an nnU-Net folder")
    layers = {key: _located(network.keywords[key]) for key in network.imported}
    keywords = network.keywords | layers | {"deep_supervision": False}
    net = _located(network.name)(input_channels=network.channels, num_classes=network.classes, **keywords)
    wanted, saved = (
        {name: value.shape for name, value in each.items()} for each in (net.state_dict(), weights)
    )
    if odd := [name for name in wanted | saved if wanted.get(name) != saved.get(name)]:
        raise InputError(
            f"the checkpoint doesn't fit the network of its plans and dataset.json, as at {odd[0]}. Either "
            f"they are from another training, or {network.trainer} builds a network of its own, which isn't "
            "supported"
        )
    net.load_state_dict(weights)
    return net


def _located(name: str) -> Any:
    if (found := pydoc.locate(name)) is None:
        raise InputError(f"the plans name {name}, which isn't installed")
    return found
