"""Telling a researcher what is wrong with a loss."""

from jaxboost.objective.check.faults import LossReport, check_loss

__all__ = ["LossReport", "check_loss"]
