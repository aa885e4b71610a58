"""Guards on the settings that the model's code read from outside the model while it was captured."""

import operator
from collections.abc import Sequence
from typing import Any

from meshwright.capture.watching.locations import is_same
from meshwright.capture.watching.watch import Setting


class SettingGuards:
    """Holds the values that the settings have now, and tells later whether they still have them."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self._settings = settings
        self._reads = [setting.location.read for setting in settings]
        self._values = [read() for read in self._reads]
        # Most settings are functions, classes, modules or empty containers. Each sort is checked in one pass.
        self._held: tuple[list[Any], list[Any]] = [], []
        self._copied: tuple[list[Any], list[Any]] = [], []
        self._empty = []
        for setting, value in zip(settings, self._values):
            location = setting.location
            if location.is_copy and value == ():
                self._empty.append(location.container)
            else:
                reads, values = self._copied if location.is_copy else self._held
                reads.append(location.read)
                values.append(value)

    def is_current(self) -> bool:
        """Whether every setting still has its value."""
        reads, values = self._held
        if not all(map(operator.is_, map(operator.call, reads), values)):
            return not self.changed()
        reads, values = self._copied
        return not any(map(len, self._empty)) and all(map(is_same, map(operator.call, reads), values))

    def changed(self) -> list[str]:
        """Returns the names of the settings that have other values now."""
        return [
            setting.name
            for setting, now, then in zip(self._settings, map(operator.call, self._reads), self._values)
            if now is not then and not is_same(now, then)
        ]
