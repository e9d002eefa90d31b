"""A bundle's network. MONAI's own are built from their arguments alone, and any other is code."""

import copy
from typing import Any

from gpujobs.errors import InputError, require
from gpujobs.kernels.frameworks import PYTORCH
from gpujobs.kernels.sources.monai_bundle.entries import Code, Component
from gpujobs.kernels.sources.packages import Package
from gpujobs.nested import leaves, map_leaves

_NETWORKS = (
    *("ahnet", "attentionunet", "autoencoder", "basicunet", "basicunetplusplus", "dints", "dynunet"),
    *("flexibleunet", "highresnet", "mednext", "mednextsmall", "mednextbase", "mednextmedium"),
    *("mednextlarge", "segresnet", "segresnetds", "segresnetvae", "swinunetr", "topologyinstance"),
    *("unet", "unetr", "vnet"),
)
"""Those of `monai.networks.nets` that give maps and, without `pretrained`, neither fetch nor read a file."""


def first_code(entry: Any) -> Component | Code | None:
    """The first part of a network that is code."""
    for each in leaves(entry):
        if isinstance(each, Code) or (isinstance(each, Component) and each.name.lower() not in _NETWORKS):
            return each
        if isinstance(each, Component) and (code := first_code(_arguments(each))):
            return code
    return None


def script_file(network: Any) -> str | None:
    """The TorchScript file that it is loaded from, which has its weights too."""
    path = None
    if isinstance(network, Code) and network.function == "torch.jit.load" and network.args:
        path = network.args[0]
    elif isinstance(network, Component) and network.target == "torch.jit.load":
        path = network.args.get("f")
    return path if isinstance(path, str) else None


def build(network: Component | Code, tree: dict[str, Any], package: Package, trust_code: bool) -> Any:
    """Only workers call this, and for code only if it is trusted."""
    if path := script_file(network):
        return PYTORCH.module("package_scripts").read_script(
            package.root / path, package.open(path), trust_code
        )
    if first_code(network) is None:
        return _built(network)
    parser = require("monai.bundle", "monai", "a MONAI bundle").ConfigParser(copy.deepcopy(tree))
    package.allow_imports()
    parser.update({"bundle_root": str(package.root), "device": "$torch.device('cpu')"})
    if isinstance(network, Component) and "pretrained" in network.args:
        parser[f"{network.id}::pretrained"] = False
    try:
        return parser.get_parsed_content(network.id)
    except Exception as error:  # MONAI wraps what went wrong in errors that only name the entry
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        advice = "; unpack the zip, so that it finds its files" * isinstance(cause, NotADirectoryError)
        raise InputError(
            f"the network of {package.path.name} can't be built: {type(cause).__name__}: {cause}{advice}"
        ) from error


def _arguments(entry: Component) -> dict[str, Any]:
    """The workers place the network, and the checkpoint replaces any weights that it would download."""
    return {name: value for name, value in entry.args.items() if name not in ("pretrained", "device")}


def _built(entry: Any) -> Any:
    if not isinstance(entry, Component):
        return entry
    nets = require("monai.networks.nets", "monai", "a MONAI bundle")
    return getattr(nets, entry.name)(**map_leaves(_built, _arguments(entry)))
