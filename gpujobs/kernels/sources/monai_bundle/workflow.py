"""What a bundle's evaluator does: its network and weights, its inferer, and the transforms around them."""

import re
from dataclasses import replace
from typing import Any

from gpujobs.errors import InputError, whole_number
from gpujobs.kernels.sources.monai_bundle.config import Config
from gpujobs.kernels.sources.monai_bundle.entries import (
    NEEDED,
    Code,
    Component,
    OneOf,
    UnsupportedError,
    known,
    one_number,
)
from gpujobs.kernels.sources.monai_bundle.postprocessing import Postprocessing
from gpujobs.kernels.sources.monai_bundle.preprocessing import Preprocessing
from gpujobs.kernels.sources.recipe import Recipe
from gpujobs.nested import leaves, one_or_many

_STAGES = ("initialize", "run", "evaluating", "finalize")
_SETTINGS = re.compile(
    r"\$\s*(import |from |print\(|[\w.]*set_determinism\(|setattr\(torch\.backends\.cudnn,"
    r"|torch\.(set_num_threads|cuda\.empty_cache)\()"
)
"""Statements that leave the result alone."""
_DATASETS = ("Dataset", "CacheDataset", "PersistentDataset", "SmartCacheDataset")
_OBSERVERS = (
    *("StatsHandler", "TensorBoardStatsHandler", "TensorBoardImageHandler", "MLFlowHandler"),
    *("LogfileHandler", "MetricsSaver", "GarbageCollector"),
)
_ABOUT_RUNNING = (
    "device non_blocking amp amp_kwargs to_kwargs compile compile_kwargs epoch_length key_val_metric "
    "additional_metrics metric_cmp_fn"
)
_ABOUT_MEMORY = (
    "sw_batch_size sw_device device progress cache_roi_weight_map cpu_thresh buffer_steps buffer_dim"
)
_PADDINGS = {"constant": "zeros", "replicate": "edge", "reflect": "reflect"}


class Workflow:
    def __init__(self, config: Config) -> None:
        stages = [each for stage in _STAGES for each in leaves(config.get(stage)) if each is not None]
        runs = [each for each in stages if isinstance(each, Code) and each.function == "run"]
        evaluator = runs[0].owner if runs else config.get("evaluator")
        if evaluator is None:
            raise UnsupportedError("it has no SupervisedEvaluator, so its inference is code of its own")
        self._evaluator = known(evaluator, "SupervisedEvaluator")
        self._evaluator.take(
            f"{_ABOUT_RUNNING} network val_data_loader inferer postprocessing val_handlers",
            mode=OneOf("eval"),
            decollate=OneOf(True),
        )
        self.network = self._part(self._evaluator, "network")
        self._others = [each for each in stages if each not in runs[:1]]
        self._others += one_or_many(self._evaluator.args.get("val_handlers") or []) + config.required

    def checkpoint(self) -> tuple[str, str] | None:
        """The file that the network's weights are loaded from, and their key if it holds more."""
        found = []
        for each in self._others:
            if isinstance(each, Code) and each.function == "__call__":
                each = each.owner
            if each is None or (isinstance(each, Code) and _SETTINGS.match(each.text)):
                continue
            if isinstance(each, Code) and (each.function, each.owner) == ("load_state_dict", self.network):
                load = each.args[0] if each.args else None
                if isinstance(load, Code) and load.function == "torch.load" and load.args:
                    found.append((each, load.args[0], ""))
                    continue
            if known(each, "CheckpointLoader", *_OBSERVERS).name == "CheckpointLoader":
                each.take("load_path load_dict name map_location strict strict_shape")
                with each.reading():
                    keys = [
                        key for key, value in dict(each.args["load_dict"]).items() if value == self.network
                    ]
                    found += [(each, each.args["load_path"], key) for key in keys]
                if not keys:
                    raise each.refusal("for anything but the evaluator's own network")
        for entry, path, _ in found:
            if not isinstance(path, str) or path != found[0][1]:
                raise UnsupportedError(f"{entry} isn't supported with the path {path}")
        return found[0][1:] if found else None

    def recipe(self, activation: str | None) -> tuple[Recipe, list[str]]:
        """With notes for the user. `activation` is the caller's."""
        loader = known(self._part(self._evaluator, "val_data_loader"), "DataLoader", "ThreadDataLoader")
        if "collate_fn" in loader.args:
            raise loader.refusal(f"with collate_fn={loader.args['collate_fn']}")
        before = Preprocessing(known(self._part(loader, "dataset"), *_DATASETS).args.get("transform"))
        after = Postprocessing(self._evaluator.args.get("postprocessing"), before, activation)
        windows, padding, depth_axis = self._inferer()
        orders = before.geometry.orders[0], after.order
        channels = self._of_network("in_channels")
        recipe = Recipe(
            None,
            before.normalization(padding),
            (after.postprocess and after.postprocess.activation) or "none",
            input_channels=channels,
            own_geometry=replace(before.geometry, orders=orders, depth_axis=depth_axis),
            postprocess=after.postprocess,
            **windows,
        )
        return recipe, after.notes

    def _inferer(self) -> tuple[dict[str, Any], str, int | None]:
        """The recipe's fields for windows, their padding, and the axis along which a 2-D network goes."""
        entry = self._evaluator.args.get("inferer") or Component("inferer", "SimpleInferer", {})
        known(entry, "SimpleInferer", "SlidingWindowInferer", "SlidingWindowInfererAdapt", "SliceInferer")
        if entry.name == "SimpleInferer":
            entry.take()
            return {}, "zeros", None
        sliced = {"spatial_dim": OneOf(0, 1, 2)} if entry.name == "SliceInferer" else {}
        given = entry.take(
            _ABOUT_MEMORY,
            roi_size=NEEDED,
            overlap=0.25,
            mode=OneOf("constant", "gaussian"),
            sigma_scale=0.125,
            padding_mode=OneOf(*_PADDINGS),
            cval=OneOf(0),
            with_coord=OneOf(False),
            **sliced,
        )
        with entry.reading():
            if given.mode == "gaussian" and one_number(entry, "sigma_scale", given.sigma_scale) != 0.125:
                raise entry.refusal(f"with sigma_scale={given.sigma_scale}")
            sizes = one_or_many(given.roi_size)
            if not all(size and size > 0 for size in sizes):
                raise entry.refusal(f"with roi_size={given.roi_size}, which follows the scan's size")
            sizes *= (self._of_network("spatial_dims") or 3) if len(sizes) == 1 else 1
            window = tuple(whole_number("roi_size", size) for size in sizes)
            overlap = float(one_number(entry, "overlap", given.overlap))
        windows = {"window": window, "overlap": overlap, "blend": given.mode}
        return windows, _PADDINGS[given.padding_mode], given.spatial_dim if sliced else None

    def _of_network(self, name: str) -> int | None:
        value = self.network.args.get(name) if isinstance(self.network, Component) else None
        return value if isinstance(value, int) else None

    @staticmethod
    def _part(entry: Component, name: str) -> Any:
        if not isinstance(part := entry.args.get(name), Component | Code):
            raise InputError(f"{entry} lacks its {name}")
        return part
