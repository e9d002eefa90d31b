"""A run's scalars, as TensorBoard's event files."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpujobs.errors import InputError, require

_PLACES = ("epoch", "step")


def folder_for(option: Any, run_dir: str | os.PathLike[str] | None) -> Path | None:
    if option is None or option is False:
        return None
    if not isinstance(option, str | os.PathLike) and (option is not True or run_dir is None):
        raise InputError(f"tensorboard must be a folder, or True together with run_dir, not {option!r}")
    require("tensorboard", "tensorboard", "tensorboard=")
    return Path(run_dir or "", "tensorboard") if option is True else Path(option)


class Board:
    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._writer = EventFileWriter(str(folder), flush_secs=10)
        except OSError as error:
            raise InputError(f"can't write TensorBoard's files in {folder}: {error.strerror}") from error
        self._events = event_pb2

    def begin_after(self, step: int) -> None:
        """Have TensorBoard drop what an earlier attempt wrote of the steps that will be made again."""
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step + 1, session_log=start))

    def write(self, group: str, record: Mapping[str, Any]) -> None:
        event = self._events.Event(wall_time=time.time(), step=record["step"])
        for name, value in record.items():
            tag = f"validation/{name.removeprefix('val_')}" if name.startswith("val_") else f"{group}/{name}"
            parts = {f"{tag}/{i}": part for i, part in enumerate(value)} if isinstance(value, list) else {}
            for label, number in (parts or {tag: value}).items():
                if name not in _PLACES and isinstance(number, int | float):
                    event.summary.value.add(tag=label, simple_value=number)
        self._writer.add_event(event)

    def close(self) -> None:
        self._writer.close()
