"""A loss's fields as scikit-learn parameters, such as `loss__level`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from jaxboost.loss import Loss, loss_fields


def get_loss_params(loss: object) -> dict[str, Any]:
    """The arguments of a `Loss`, and as `outer__inner` those of the losses in it. A plain function has none."""
    if not isinstance(loss, Loss):
        return {}
    params = {field.name: getattr(loss, field.name) for field in loss_fields(loss) if field.init}
    for outer, value in list(params.items()):
        params |= {f"{outer}__{inner}": each for inner, each in get_loss_params(value).items()}
    return params


def with_loss_params(loss: object, params: Mapping[str, Any], path: str = "loss") -> Loss:
    """A copy of the loss at `path` with these parameters changed."""
    if not isinstance(loss, Loss):
        raise ValueError(
            f"Invalid parameter '{path}__{next(iter(params))}': {path} is {loss!r}, which has no fields. "
            "Give the estimator a Loss, such as jaxboost.losses.Quantile()."
        )
    current = {name: value for name, value in get_loss_params(loss).items() if "__" not in name}
    changes: dict[str, Any] = {}
    nested: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in params.items():
        outer, _, inner = name.partition("__")
        if outer not in current:
            raise ValueError(f"Invalid parameter '{path}__{outer}': the fields of {loss!r} are {list(current)}.")
        if inner:
            nested[outer][inner] = value
        else:
            changes[outer] = value
    for outer, inner_params in nested.items():
        changes[outer] = with_loss_params(changes.get(outer, current[outer]), inner_params, f"{path}__{outer}")
    # set_params(**get_params()) must change nothing, though a default that was filled in now looks like a choice.
    restated = changes.keys() == current.keys() and all(changes[name] is current[name] for name in current)
    return loss if restated else loss.replace(**changes)
