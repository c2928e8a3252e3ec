"""What is known against a saved model, before a plant relies on it."""

from flower_ppfl.core.state.saved_models import SavedModel
from flower_ppfl.errors import ConfigError
from flower_ppfl.quality import Quality, assess
from flower_ppfl.records import Factory
from flower_ppfl.records.names import listed


def doubts(
    model: SavedModel, factory: Factory, unseen: list[str], *, allow_poor: bool
) -> list[str]:
    """Return what its user must be told. It was never trained on the ``unseen`` classes.

    Raises
    ------
    ConfigError
        If its evaluation shows it to be no better than guessing, unless ``allow_poor``.
    """
    found = []
    if unseen:
        found.append(
            f"The class {listed(unseen)} was never seen in training, so the model cannot find it. "
            "Train again with records of it, and meanwhile go by a --baseline."
        )
    if not model.inputs.keys() >= factory.inputs().keys():
        found.append(
            "This model was saved without its classes, signals, bounds and steps, so the config "
            "cannot be checked against it. Make sure that it is the one from training."
        )
    if (quality := assess(model.evaluation)) is None:
        return [
            *found,
            "This model has no evaluation by class, so nothing shows that it beats guessing. "
            "Store test records with `flower-ppfl ingest --test` before the next training.",
        ]
    figures = (
        f"On the test records it was right on {quality.accuracy:.1%}, and the commonest class "
        f"has {quality.commonest.share:.1%}."
    )
    if _guesses(quality) and not allow_poor:
        raise ConfigError(
            " ".join([*found, f"{quality.warning()} {figures}"])
            + f" Train again, go by a --baseline, or give --allow-poor-model to use {model.path}."
        )
    if warning := quality.warning():
        found.append(f"{warning} {figures}")
    classes = zip(factory.classes, quality.classes, strict=False)
    if untested := [name for name, one in classes if one.recall is None and name not in unseen]:
        found.append(
            f"The model was never tested on {listed(untested)}. If that class was never seen in "
            "training either, the model cannot find it."
        )
    return found


def _guesses(quality: Quality) -> bool:
    """Where faults are rare, a model that finds them may lose on accuracy and still be of use."""
    recalls = [one.recall for one in quality.classes if one.recall is not None]
    mistakes_avoided = quality.accuracy - quality.commonest.share
    little = mistakes_avoided < 0.1 * (1 - quality.commonest.share)
    return len(recalls) > 1 and little and sum(recalls) < 1.5
