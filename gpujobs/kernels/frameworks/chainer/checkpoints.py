"""Loads saved weights into a Chainer link."""

from collections.abc import Mapping
from typing import Any

import chainer
import numpy as np

from gpujobs.kernels.frameworks.weight_sets import Slot, choose_weights


def load_weights(link: Any, saved: Mapping[str, Any], key: str | None) -> None:
    serializer = chainer.serializers.DictionarySerializer()
    serializer.save(link)
    # What a link sizes on its first batch is saved as None.
    slots = [
        Slot([name], None if own.dtype == object else own.shape) for name, own in serializer.target.items()
    ]
    chosen = choose_weights(slots, saved, key)
    chainer.serializers.NpzDeserializer({name: np.asarray(chosen[name]) for name in chosen}).load(link)
