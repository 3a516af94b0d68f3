"""What a loaded model has in place of a user's loss, whose code no file holds."""

import dataclasses
from typing import Any

from jax import Array

from jaxboost.loss import Loss, static


class DetachedLoss(Loss):
    """Stands in for a user's loss whose code was not given to `load`. Its fields' values are in `fields`."""

    name: str
    saved: Any = static()  # its entry in the file's header
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def output_names(self) -> list[str] | None:
        return self.saved.get("output_names")  # type: ignore[no-any-return]

    def __call__(self, raw: Array, y: Any) -> Array:
        raise ValueError(f"The file does not hold the code of the loss {self.name}. Use jaxboost.load(path, loss=...).")


class DetachedLinkLoss(DetachedLoss):
    """A `DetachedLoss` that had its own inverse link."""

    def predict(self, raw: Array) -> Any:
        raise ValueError(
            f"predict needs the inverse link of the loss {self.name}, whose code the file does not hold. "
            "Use jaxboost.load(path, loss=...), or predict_raw for scores without the link."
        )
