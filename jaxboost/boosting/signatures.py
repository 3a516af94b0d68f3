"""Showing the arguments that a function passes on as `**keywords` in its signature and in `help()`.

An argument is described once: a setting in `Config`, and any other in the docstring of the function that it is for.
"""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from jaxboost.boosting.config import arguments_section

Documented = TypeVar("Documented", bound=Callable[..., Any])

_SECTION = re.compile(r"^Args:\n((?:    .*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


def passes_on(receiver: Callable[..., Any], names: Iterable[str] = ()) -> Callable[[Documented], Documented]:
    """Declare that a function, or a class's constructor, hands its arguments to `receiver`.

    Its signature shows the receiver's parameters of these `names` in place of `**keywords`. Its docstring, which must
    have an "Args:" section, gets the receiver's description of every argument that it does not describe itself.
    """

    def decorate(documented: Documented) -> Documented:
        function: Any = vars(documented)["__init__"] if isinstance(documented, type) else documented
        signature, theirs = inspect.signature(function), inspect.signature(receiver).parameters
        parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        parameters += [theirs[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in names]
        function.__signature__ = signature.replace(parameters=parameters)

        known = _descriptions(receiver) | _descriptions(documented)
        section = arguments_section({each.name: known[each.name] for each in parameters if each.name in known})
        documented.__doc__ = _SECTION.sub(lambda _: section + "\n", _docstring(documented))
        return documented

    return decorate


def _docstring(documented: object) -> str:
    return inspect.cleandoc(documented.__doc__ or "")  # None under python -OO


def _descriptions(documented: object) -> dict[str, str]:
    section = _SECTION.search(_docstring(documented))
    return {name: " ".join(text.split()) for name, text in _ENTRY.findall(section[1] if section else "")}
