"""Packages that only some sources need."""

import importlib
from types import ModuleType


def require(module: str, package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package}, which did not load ({error}). "
            f"Install it with: pip install {package}"
        ) from error
