"""Pictures of models and losses, drawn with matplotlib, which the `plot` extra installs.

Each function takes a `Model` or a fitted estimator, draws on `ax` or else on a new figure, and returns the axes.
"""

from jaxboost.plot.charts import importances, learning_curves
from jaxboost.plot.dependence import partial_dependence
from jaxboost.plot.diagram import tree
from jaxboost.plot.objective import loss

__all__ = ["importances", "learning_curves", "loss", "partial_dependence", "tree"]
