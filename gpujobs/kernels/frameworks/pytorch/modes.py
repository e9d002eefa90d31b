"""Evaluation mode, also for networks that were traced or exported without it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from gpujobs.kernels.frameworks.predictor import training_statistics
from gpujobs.kernels.frameworks.pytorch.common import method_graphs, set_input

_MODAL = re.compile("dropout|batch_norm|instance_norm|dot_product")
Call = tuple[str, dict[str, Any], Callable[[str, Any], None]]
"""An operation in a graph: its name, its arguments, and a function that changes one of them."""


class Evaluation:
    """Puts a worker's own copy of a network into evaluation mode."""

    def __init__(self, net: Any) -> None:
        self.notes: list[str] = []
        self.graph_changed = False
        # A frozen TorchScript module has no `training`.
        if not getattr(net, "training", True) and (left := _layers_in_training(net)):
            self.notes.append(
                f"the model is in evaluation mode but its layer {left[0]} is not, and all layers now are; "
                "to keep such a mix, call the model in a function"
            )
        with suppress(NotImplementedError):  # an exported program's module has no modes
            net.eval()
        norms = [layer for layer in net.modules() if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm)]
        self.mixes_samples = any(layer.training or layer.running_mean is None for layer in norms)
        """Whether an output depends on the rest of its batch."""
        for module in net.modules():
            self.mixes_samples |= _is_scripted_norm_without_statistics(module)
            for call in _calls(module):
                self._inspect(*call)
        if self.graph_changed:
            self.notes.append("the model was traced or exported with dropout on, which has been turned off")

    def _inspect(self, name: str, arguments: dict[str, Any], change: Callable[[str, Any], None]) -> None:
        if arguments.get("training") is True or arguments.get("use_input_stats") is True:
            if arguments.get("running_mean") is not None:
                raise training_statistics()
            self.mixes_samples |= "batch_norm" in name and "_legit" not in name  # that is instance norm's too
        elif arguments.get("train") is True and arguments.get("p") != 0:
            change("train", False)
            self.graph_changed = True
        elif isinstance(share := arguments.get("dropout_p"), float) and share:
            change("dropout_p", 0.0)
            self.graph_changed = True


def _layers_in_training(net: Any) -> list[str]:
    """Those for which it matters."""
    return [
        name
        for name, layer in net.named_modules()
        if getattr(layer, "training", False)
        and (
            getattr(layer, "running_mean", None) is not None
            or (isinstance(layer, torch.nn.modules.dropout._DropoutNd) and layer.p > 0)
        )
    ]


def _is_scripted_norm_without_statistics(module: Any) -> bool:
    return "BatchNorm" in getattr(module, "original_name", "") and getattr(module, "running_mean", 0) is None


def _calls(module: Any) -> Iterator[Call]:
    """The module's own operations that have a mode, apart from those under a condition."""
    if isinstance(module, torch.jit.ScriptModule):
        for graph in method_graphs(module):
            for node in [node for node in graph.nodes() if _MODAL.search(node.kind())]:
                names = [each.name for each in torch._C.parse_schema(node.schema()).arguments]
                values = [v.toIValue() if v.node().kind() == "prim::Constant" else v for v in node.inputs()]
                yield (
                    node.kind(),
                    dict(zip(names, values, strict=False)),
                    partial(_rewire, graph, node, names),
                )
    elif isinstance(module, torch.fx.GraphModule):
        for node in module.graph.nodes:
            if isinstance(node.target, torch._ops.OpOverload) and _MODAL.search(str(node.target)):
                names = [each.name for each in node.target._schema.arguments]
                arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
                yield str(node.target), arguments, partial(_update, module, node, names)


def _rewire(graph: Any, node: Any, names: list[str], name: str, value: Any) -> None:
    set_input(graph, node, names.index(name), value)


def _update(module: Any, node: Any, names: list[str], name: str, value: Any) -> None:
    if name in node.kwargs:
        node.update_kwarg(name, value)
    else:
        node.update_arg(names.index(name), value)
    module.recompile()
