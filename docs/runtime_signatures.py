"""A Griffe extension that shows the signatures and docstrings which jaxboost derives on import, as `help()` does."""

import inspect
import re

import griffe

import jaxboost

DERIVED = "Config", "fit", "cross_validate", "Regressor", "Classifier", "Regressor.fit"


class RuntimeSignatures(griffe.Extension):
    def on_package(self, *, pkg, **_):
        if pkg.name != "jaxboost":
            return
        for path in DERIVED:
            live = jaxboost
            for name in path.split("."):
                live = getattr(live, name)
            documented = pkg[f"{live.__module__.removeprefix('jaxboost.')}.{live.__qualname__}"]
            documented.docstring.value = inspect.getdoc(live)
            vars(documented.docstring).pop("parsed", None)
            if documented.is_class:
                documented.set_member("__init__", griffe.Function("__init__"))
                documented, live = documented["__init__"], live.__init__
            documented.parameters = griffe.Parameters(*map(_parameter, inspect.signature(live).parameters.values()))


def _parameter(parameter):
    annotated, has_default = parameter.annotation is not parameter.empty, parameter.default is not parameter.empty
    annotation = re.sub(r"\b(\w+\.)+(?=\w)", "", inspect.formatannotation(parameter.annotation))  # without modules
    return griffe.Parameter(
        parameter.name,
        annotation=annotation if annotated else None,
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=repr(parameter.default) if has_default else None,
    )
