"""A ready-made ClientApp that trains a classifier on a factory's records."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn

from flower_ppfl.clients import edge_training, linear_training
from flower_ppfl.clients.mod import BlindedPaillierMod
from flower_ppfl.clients.privacy import Noise, NoiseOption, resolve
from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.flower_records import records_of
from flower_ppfl.linear import LinearClassifier
from flower_ppfl.logs import logger
from flower_ppfl.noise import DpSgd, NoisedRecords, UpdateNoise, checks
from flower_ppfl.records import Dataset, Factory, load_dataset, load_factory
from flower_ppfl.records.factory import FACTORY_FILE, TrainingSettings

_WEIGHT = "num-examples"
_USUAL_MU = 1.0  # The largest that the FedProx paper tries.
_Mod = Callable[[Message, Context, Callable[[Message, Context], Message]], Message]


class EdgeClient(ClientApp):
    """A ClientApp that trains on a factory's stored records and encrypts through the mod.

    The factory config gives the training settings, any DP-SGD budget, and whether there is a test
    set that needs no protection. The node evaluates on that set or not at all. The server's train
    config may set ``lr``, or a ``proximal-mu`` above 1, only if the factory config allows it.

    Parameters
    ----------
    model : torch.nn.Module, or a function that returns one, optional
        A classifier from a record's values to one logit for each class. By default it is the
        built-in linear one, which the server makes with `starting_model`.
    factory : path, optional
        The factory config. By default, ``factory.toml`` in each node's folder.
    noise : UpdateNoise, DpSgd, or a function of the Context, optional
        As for `BlindedPaillierMod`, where the config has no ``[dp_sgd]`` table.
    mods : list of mods, optional
        Further mods, which run inside ours.

    Examples
    --------
    >>> app = EdgeClient()
    """

    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module] | None = None,
        factory: Path | str | None = None,
        *,
        noise: NoiseOption = None,
        mods: Iterable[_Mod] = (),
    ) -> None:
        self._model, self._factory_path, self._noise_option = model, factory, noise
        super().__init__(mods=[BlindedPaillierMod(noise=self._noise, inputs=self._inputs), *mods])
        self.train()(self._train)
        self.evaluate()(self._evaluate)

    def _train(self, message: Message, context: Context) -> Message:
        factory = self._factory(context)
        model = self._received_model(message, factory)
        folder = storage.node_folder(context.node_config)
        records = load_dataset(folder, factory)
        if not len(records):
            raise DataError(
                f"The node at {folder} has no labelled records to train on. "
                "Store some with `flower-ppfl ingest`."
            )
        _warn_of_missing_classes(factory, records)
        if isinstance(model, LinearClassifier):
            _warn_of_unused_settings(factory)
            loss = train_round(model, factory, records)
            if not isinstance(self._noise(context), DpSgd | UpdateNoise):
                linear_training.mark_seen(model, records.y)
        else:
            loss = train_round(model, factory, records, _rates(message, factory.training))
        metrics = MetricRecord({_WEIGHT: records.records, "train_loss": loss})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    def _evaluate(self, message: Message, context: Context) -> Message:
        factory, metrics = self._factory(context), MetricRecord({_WEIGHT: 1})
        if factory.unprotected_test:
            records = load_dataset(storage.node_folder(context.node_config), factory, test=True)
            if len(records):
                model = self._received_model(message, factory)
                scores = edge_training.score(model, records.x, records.y, factory.classes)
                metrics = MetricRecord({_WEIGHT: len(records), **scores})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    def _noise(self, context: Context) -> Noise:
        factory, noise = self._factory(context), resolve(self._noise_option, context)
        if factory.dp_sgd:
            if noise:
                raise ConfigError(
                    "Both the factory config's [dp_sgd] and the app's noise option are set. "
                    "Remove one of them."
                )
            noise = DpSgd(epochs=factory.training.epochs, **factory.dp_sgd.model_dump())
        if self._model is None and isinstance(noise, DpSgd):
            noise = linear_training.one_full_step(noise)
        # Our evaluation reads only the test set that the config declares unprotected.
        if noise or factory.device_noise:
            return replace(noise or NoisedRecords(), public_evaluation=True)
        return None

    def _inputs(self, context: Context) -> dict[str, str]:
        return self._factory(context).inputs()

    def _factory(self, context: Context) -> Factory:
        default = storage.node_folder(context.node_config) / FACTORY_FILE
        return load_factory(self._factory_path or default)

    def _received_model(self, message: Message, factory: Factory) -> nn.Module:
        (arrays,) = records_of(message.content, ArrayRecord).values()
        if self._model is None:
            widths = len(factory.input_names), len(factory.classes)
            return LinearClassifier.of(arrays.to_torch_state_dict(), *widths)
        # In simulation, nodes share a process, and must not share a module.
        model = copy.deepcopy(self._model) if isinstance(self._model, nn.Module) else self._model()
        try:
            model.load_state_dict(arrays.to_torch_state_dict())
        except RuntimeError as error:
            raise DataError(
                f"The server's model is not this node's. Give both the same layers. {error}"
            ) from None
        return model


def train_round(
    model: nn.Module, factory: Factory, records: Dataset, rates: tuple[float, float] | None = None
) -> float:
    """Train as the config says, and return the loss. ``rates`` are a network's ``lr`` and mu."""
    settings = factory.training
    class_weights = np.array(settings.class_weights) if settings.class_weights else None
    if isinstance(model, LinearClassifier):
        return linear_training.train(model, records, class_weights)
    learning_rate, proximal_mu = rates or (settings.learning_rate, 0.0)
    return edge_training.train(
        model,
        records.x,
        records.y,
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        learning_rate=learning_rate,
        momentum=settings.momentum,
        proximal_mu=proximal_mu,
        class_weights=class_weights,
    )


def _warn_of_missing_classes(factory: Factory, records: Dataset) -> None:
    for index in np.setdiff1d(range(len(factory.classes)), records.y):
        logger.warning(
            "This node has no training record of the class %r. If no other has any, the class is "
            "never seen, and the model cannot learn it.",
            factory.classes[index],
        )


def _warn_of_unused_settings(factory: Factory) -> None:
    unused = factory.training.model_fields_set - {"class_weights"}
    if factory.dp_sgd:
        unused |= factory.dp_sgd.model_fields_set & {"clip_norm", "sample_rate"}
    if unused:
        logger.warning(
            "The built-in classifier does not use the factory config's %s. Remove that, or give "
            "EdgeClient a network.",
            ", ".join(sorted(unused)),
        )


def _rates(message: Message, settings: TrainingSettings) -> tuple[float, float]:
    """Return the learning rate and FedProx's mu.

    A server that could stop every node but one from learning would find that one's update in the
    mean. So it gets its way only within limits, or where the factory config says so.
    """
    config_records = records_of(message.content, ConfigRecord).values()
    config = {name: value for record in config_records for name, value in record.items()}
    rate = checks.number("lr", config.get("lr", settings.learning_rate), 0, 1e6)
    mu = checks.number("proximal-mu", config.get("proximal-mu", 0), 0, 1e6)
    own = settings.learning_rate, min(mu, _USUAL_MU)
    if settings.server_sets_rate or (rate, mu) == own:
        return rate, mu
    logger.warning(
        "The server asks for lr=%g and proximal-mu=%g, and this node uses %g and %g. To obey it, "
        "set server_sets_rate = true under [training] in the factory config.",
        *(rate, mu, *own),
    )
    return own
