"""Lets transformers read a config without importing PyTorch, which would take it three seconds."""

import contextlib
import importlib.util
import sys
import threading
from collections.abc import Iterator
from typing import Any, cast

_ours: dict[str, Any] = {}  # the modules of a transformers that has never seen PyTorch
_turn = threading.Lock()


@contextlib.contextmanager
def without_torch() -> Iterator[None]:
    """transformers remembers whether it found PyTorch, so our copy leaves `sys.modules` again afterwards."""
    with _turn:
        if sys.modules.keys() & {"torch", "transformers"} or not importlib.util.find_spec("torch"):
            yield
            return
        sys.modules.update(_ours | {"torch": cast(Any, None)})  # None makes an import fail
        try:
            yield
        finally:
            del sys.modules["torch"]
            names = [name for name in list(sys.modules) if name.partition(".")[0] == "transformers"]
            _ours.update({name: sys.modules.pop(name) for name in names})
            if logging := _ours.get("transformers.utils.logging"):
                logging.disable_default_handler()  # or the user's own copy would print each line twice
