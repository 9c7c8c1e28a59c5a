"""What each `model_type` means. A file here holds one lineage: its config readers and its weight maps.

It lists them in `FAMILIES`. It may also list `WRAPPERS`, which feed images to a text model as plain tokens
and so leave its layout as it is, and `RESTATED`, which put a publisher's own keys into transformers' words.
"""

import importlib
import pkgutil
from collections.abc import Callable

from tokattn.families.family import Family, Fields

_MODULES = [importlib.import_module(f"{__name__}.{one.name}") for one in pkgutil.iter_modules(__path__)]

FAMILIES: dict[str, Family] = {}
WRAPPERS: list[str] = []
RESTATED: dict[str, Callable[[Fields], Fields]] = {}
for _module in _MODULES:
    FAMILIES |= getattr(_module, "FAMILIES", {})
    WRAPPERS += getattr(_module, "WRAPPERS", ())
    RESTATED |= getattr(_module, "RESTATED", {})
