"""Warnings about a table's columns."""

import inspect
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_MOST_NAMED = 20


def warn(message: str) -> None:
    """Warn at the line that called jaxboost, so that Python shows a message once for each such line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def columns_called(names: Sequence[str]) -> str:
    """Such as "columns 'a', 'b' of X"."""
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"{'columns' if len(names) > 1 else 'column'} {', '.join(names[:_MOST_NAMED])}{more} of X"
