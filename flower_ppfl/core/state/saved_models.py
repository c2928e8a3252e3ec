"""Finding the models that nodes have saved, and telling which are final."""

from dataclasses import dataclass
from pathlib import Path

from flower_ppfl.core.protocol.outcome import Metrics
from flower_ppfl.core.state.models import ENDING_NAME, FILE_NAME, read_about, read_ending
from flower_ppfl.core.state.node import START_FILE
from flower_ppfl.errors import StorageError
from flower_ppfl.logs import logger


@dataclass(frozen=True)
class SavedModel:
    """One node's model of one training."""

    path: Path
    round: int
    final: bool | None
    """None if a release before 0.3 saved it, or if it has no id, and so is of no training."""
    reached: int
    """The training's last round, as far as this node knows."""
    evaluation: Metrics
    inputs: dict[str, str]

    @classmethod
    def at(cls, path: Path) -> "SavedModel":
        about, ending = read_about(path), read_ending(path.parent)
        if ending and ending.model_id == about.id:
            return cls(path, about.round, True, ending.last_round, ending.evaluation, about.inputs)
        final = False if about.marks_final and about.id else None
        return cls(path, about.round, final, about.round, {}, about.inputs)

    @property
    def training(self) -> str:
        return self.path.parent.name


def changed(key_folder: Path) -> float:
    """Return when a node last began, advanced or ended this training."""
    paths = (key_folder / name for name in (START_FILE, FILE_NAME, ENDING_NAME))
    return max(path.stat().st_mtime for path in paths if path.exists())


def find_model(path: Path) -> SavedModel:
    """Return the model in a file, or else the final model of the newest training in a folder."""
    if path.is_file():
        return SavedModel.at(path)
    folders = {file.parent for name in (START_FILE, FILE_NAME) for file in path.rglob(name)}
    if not folders:
        raise StorageError(
            f"There is no saved model at {path}. Nodes save the global model in their own "
            "folders, and log where. Run this on a node, or pass the logged path."
        )
    # A slow node may save an earlier round last, so the time only picks the training.
    training = max(folders, key=changed).name
    files = [folder / FILE_NAME for folder in sorted(folders) if folder.name == training]
    saved = [SavedModel.at(file) for file in files if file.exists()]
    remedy = (
        f'Once the training has ended, have the server resume it with resume="{training}" and no '
        "more rounds, which hands the final model over. `flower-ppfl models` lists what is saved."
    )
    if not saved:
        raise StorageError(f"{path} has no model of its newest training, {training}. {remedy}")
    model = max(saved, key=lambda one: (one.reached, one.final is not False))
    if model.final is False:
        raise StorageError(
            f"The newest model at {path} is that of round {model.round} of training {training}, "
            f"and is not final. To use it as it is, pass its file: {model.path}. {remedy}"
        )
    logger.info("Taking round %d of training %s, from %s.", model.round, training, model.path)
    return model
