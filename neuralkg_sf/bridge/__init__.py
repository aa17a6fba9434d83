"""Everything specific to NeuralKG: subclasses of its models, its options and its checkpoints.

Only `engine`, `layers`, `lit_models` and `models` need neuralkg and dgl. They are imported on first
use, through `import_dgl_module`.
"""

import os
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from neuralkg_sf.errors import UserError

if TYPE_CHECKING:
    from neuralkg_sf.bridge.lit_models import SFCompGCNLitModel, SFRGCNLitModel
    from neuralkg_sf.bridge.models import SFRGCN, SFCompGCN, SFNBFNet

__all__ = ["SFRGCN", "SFCompGCN", "SFCompGCNLitModel", "SFNBFNet", "SFRGCNLitModel"]


def import_dgl_module(name: str) -> ModuleType:
    """Import a module of this package that needs neuralkg and dgl.

    Raises:
        UserError: If either library cannot be imported.
    """
    # Without it, DGL prompts for a backend and writes the answer into the home directory.
    os.environ.setdefault("DGLBACKEND", "pytorch")
    try:
        return import_module(f"{__name__}.{name}")
    except (ImportError, OSError) as error:
        raise UserError(
            f"The neuralkg engine cannot load ({error}). It needs neuralkg 1.0.17 and dgl 1.1.3, "
            "whose wheels are for Python 3.11 on Linux and macOS. The native engine needs neither."
        ) from error


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_dgl_module("lit_models" if name.endswith("LitModel") else "models"), name)
