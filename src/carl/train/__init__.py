"""From carl.yaml to a trained, evaluated run. Called, this package is `carl.api.train`."""

import sys
from types import ModuleType

from carl import api


class _Callable(ModuleType):
    # Importing this package binds the name `carl.train`, whatever held it before.
    __call__ = staticmethod(api.train)


sys.modules[__name__].__class__ = _Callable
