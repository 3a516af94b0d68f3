"""Ready-made losses, which use nothing of boosting but the public `Loss` API. docs/losses.md says which to choose."""

from jaxboost.losses.classification import Exponential, Focal, Hinge, Logistic, Multilabel, Ordinal, Softmax
from jaxboost.losses.counts import Gamma, NegativeBinomial, Poisson, Tweedie
from jaxboost.losses.cox import Cox
from jaxboost.losses.distributions import GaussianMixture, LogNormal, Normal, StudentT
from jaxboost.losses.likelihood import Likelihood
from jaxboost.losses.masked import Masked
from jaxboost.losses.ranking import LambdaRank, ListNet
from jaxboost.losses.regression import Absolute, Expectile, Quantile, Quantiles, Squared
from jaxboost.losses.robust import Cauchy, Huber, LogCosh, Tukey
from jaxboost.losses.survival import AFT

__all__ = [
    "AFT",
    "Absolute",
    "Cauchy",
    "Cox",
    "Expectile",
    "Exponential",
    "Focal",
    "Gamma",
    "GaussianMixture",
    "Hinge",
    "Huber",
    "LambdaRank",
    "Likelihood",
    "ListNet",
    "LogCosh",
    "LogNormal",
    "Logistic",
    "Masked",
    "Multilabel",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "Quantile",
    "Quantiles",
    "Softmax",
    "Squared",
    "StudentT",
    "Tukey",
    "Tweedie",
]
