"""What the exporters share: exact thresholds, the inverse link, and a record of how rows are to be encoded."""

import warnings

import numpy as np
from numpy.typing import DTypeLike

from jaxboost.data import encoding
from jaxboost.data.features import CategoryFeature, Feature, TimeFeature
from jaxboost.inspection.splits import Splits
from jaxboost.loss import overrides
from jaxboost.prediction.detached_loss import DetachedLoss
from jaxboost.prediction.links import Link
from jaxboost.prediction.predictor import Predictor

WITHOUT_LINK = "Pass link=False to export the raw scores, and apply the link where you serve them."


class Export:
    """A model's trees as tests on the matrix of `Model.encode`, in one float type.

    Attributes:
        threshold: For each node, the greatest value of that type that passes its test.
        value, start: The forest's, in that type.
    """

    def __init__(self, model: Predictor, dtype: DTypeLike) -> None:
        if dtype not in ("float32", "float64") and np.dtype(dtype) not in (np.float32, np.float64):
            raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}.')
        self.dtype: np.dtype = np.dtype(dtype)
        self.model, self.nodes, self.splits = model, model.nodes, Splits.of(model)
        used = np.unique(self.splits.feature[self.nodes.is_split]).tolist()
        for index in used:
            check_feature(model.binner.features[index], model.feature_names[index], self.dtype)
        self.threshold = encoding.rounded_down(self.splits.threshold, self.dtype)
        with np.errstate(over="ignore"):
            self.value = self.nodes.value.astype(self.dtype)
            self.start = np.asarray(model.forest.start).astype(self.dtype)
        if not (np.isfinite(self.value).all() and np.isfinite(self.start).all()):
            raise ValueError(f"The model's leaf values or start are not all finite in {self.dtype}.")
        features = enumerate(model.binner.features)
        self._codes = {i: encoding.level_codes(f) for i, f in features if isinstance(f, CategoryFeature)}

    def codes(self, node: int) -> np.ndarray:
        """The codes that pass a categorical test, in rising order."""
        codes = self._codes[self.splits.feature[node]][self.splits.positions(node)]
        return np.sort(codes[~np.isnan(codes)]).astype(np.int64)

    def inverse_link(self) -> Link | None:
        """The model's inverse link, which a loaded model may have lost."""
        model = self.model
        if model.link is None and isinstance(model.loss, DetachedLoss) and overrides(model.loss, "predict"):
            raise ValueError(
                f"The model was loaded without the code of its loss {model.loss_name}, which has an inverse link. "
                f"Use jaxboost.load(path, loss=...). Or: {WITHOUT_LINK}"
            )
        return model.inverse_link


def check_feature(feature: Feature, name: str, dtype: np.dtype) -> None:
    """Refuse a feature whose values `dtype` would merge."""
    if isinstance(feature, CategoryFeature):
        if not encoding.encodes_as_itself(feature) and not any(isinstance(level, str) for level in feature.levels):
            warnings.warn(
                f"The categories of {name!r} are numbers, but not all whole numbers from 0 to 2^24, so the exported "
                "model takes their codes in place of them. Encode its input as model.encode does.",
                stacklevel=5,
            )
        return
    edges = feature.edges
    if edges.dtype.kind != "f" and max(map(abs, edges.tolist()), default=0) >= 2**53:
        unit = "times in nanoseconds, or far from 1970" if isinstance(feature, TimeFeature) else "integers past 2^53"
        raise ValueError(
            f"The feature {name!r} holds {unit}, which the floats of an exported model cannot tell apart. "
            "Shift it or use a coarser unit, and fit again."
        )
    merged = len(np.unique(encoding.rounded_down(edges.astype(np.float64), dtype))) < len(edges)
    if dtype == np.float32 and (merged or isinstance(feature, TimeFeature)):
        raise ValueError(f'The feature {name!r} has values that float32 cannot tell apart. Pass dtype="float64".')
