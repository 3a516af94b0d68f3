"""What a model's outputs are called."""

from jaxboost.objective.outputs import output_names, output_position
from jaxboost.prediction.predictor import Predictor


def names_of_outputs(model: Predictor) -> list[str] | None:
    """See `Model.output_names`."""
    if names := output_names(model.loss):
        return list(names)
    if model.classes is not None and len(model.classes) == model.n_outputs > 1:
        return [str(label) for label in model.classes]
    return None


def position_of_output(model: Predictor, output: int | str) -> int:
    """From an output's name or position, its position."""
    return output_position(output, names_of_outputs(model), model.n_outputs)
