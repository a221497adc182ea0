"""Import optional libraries, and give public classes stable names in pickles."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import resolve_name
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        message = f"{module.split('.')[0]} is required. Install it: pip install 'sgbt[{extra}]'"
        raise ImportError(message) from error


def create_instance(public_name: str) -> Any:
    """Return an uninitialised instance. Pickles refer to this function, so it must not move."""
    return object.__new__(resolve_name(public_name))


def export_from[Class: type](module: str) -> Callable[[Class], Class]:
    """Pickle a class's instances under its name in the public ``module``, so its code can move."""

    def decorate(cls: Any) -> Any:
        def reduce_instance(self: Any, protocol: int) -> Any:
            default: Any = object.__reduce_ex__(self, max(protocol, 2))
            create, arguments, *state = default
            if type(self) is cls:
                create, arguments = create_instance, (f"{module}:{cls.__name__}",)
            return create, arguments, *state

        cls.__reduce_ex__ = reduce_instance
        return cls

    return decorate
