"""What a fold reads besides its shipment, as far as that can be seen: the user's modules, and the environment."""

from __future__ import annotations

import os
import re
import tempfile
import time
from types import FrameType

from nblaunch.modules import is_library, is_library_path, users_module_files
from nblaunch.shipping.history import digest_of_code_file

_TEMPORARY = re.compile(r"tmp\w{8}\b|__autograph_")  # as the tempfile module and TensorFlow name them


class FoldInputs:
    def __init__(self) -> None:
        self.variables: set[str] = set()
        self._started_at, self._folder = time.time(), os.getcwd()

    def note_read(self, name: str, asker: FrameType) -> None:
        # Jupyter's own differ in every kernel, and `{**os.environ}` reads them too.
        if not (is_library_path(asker.f_code.co_filename) or name.startswith("JPY_")):
            self.variables.add(name)

    def files(self) -> dict[str, str]:
        """A digest for each, by its path from the working folder."""
        files = users_module_files().items()
        paths = [path for name, path in files if path and os.path.isfile(path) and not self._is_generated(name, path)]
        return {os.path.relpath(path, self._folder): self._digest(path) for path in paths}

    def _is_generated(self, name: str, path: str) -> bool:
        """torch and others write modules as they run, to a temporary place that differs in every kernel."""
        is_temporary = _TEMPORARY.match(os.path.relpath(path, tempfile.gettempdir()))
        return is_library(name.partition(".")[0]) or bool(is_temporary and not path.startswith(self._folder + os.sep))

    def _digest(self, path: str) -> str:
        # It may have been imported before the edit or after it, so it must match neither version.
        was_edited = self._started_at < os.path.getmtime(path) <= time.time()
        return "edited meanwhile" if was_edited else digest_of_code_file(path)
