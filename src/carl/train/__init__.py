"""From carl.yaml to a trained, evaluated run. Called, this package is `carl.api.train`."""

import inspect
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from carl import api


class _Callable(ModuleType):
    # Importing this package binds the name `carl.train`, whatever held it before.
    __call__ = staticmethod(api.train)
    __signature__ = inspect.signature(api.train)

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, as a function is, so that it can be given to a pool of processes."""
        return import_module, (self.__name__,)


sys.modules[__name__].__class__ = _Callable
# For `help(carl.train)`, and a notebook's `carl.train?`.
__doc__ = inspect.getdoc(api.train) or __doc__
