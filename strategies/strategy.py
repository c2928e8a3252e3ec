"""The strategy wrapper, for Flower's Message API."""

import time
from collections.abc import Iterable
from typing import NoReturn

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flower_ppfl.core.protocol.incentives import Incentives
from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_records import to_arrays
from flower_ppfl.logs import logger
from flower_ppfl.strategies.compatibility import examine
from flower_ppfl.strategies.message_api import EvaluateFn, MessageApiStrategy
from flower_ppfl.strategies.options import Options
from flower_ppfl.strategies.run import open_run


class BlindedPaillierStrategy(Strategy):
    """Run a strategy so that the server adds updates which it cannot read.

    Every node needs `flower_ppfl.clients.BlindedPaillierMod`.

    Parameters
    ----------
    strategy : Strategy
        FedAvg or FedProx; with ``reveal="every-round"`` also one that computes on the mean.
    reveal : {"never", "final", "every-round"}
        When the server may read the global model.
    min_cohort : int
        The fewest nodes whose updates may be unblinded together; at least 2.
    cipher : {"auto", "paillier", "hybrid"}
        ``"auto"`` takes Paillier up to 65,536 parameters, and the hybrid cipher above.
    key_bits : int
        The size of the Paillier modulus; at least 2048.
    incentives : Incentives, optional
        Told who is selected for each round and who contributes. See `ContractRewards`.
    resume : bool or str
        True continues this app's last training if it is unfinished. A training's id, as logged,
        continues that one. ``num_rounds`` counts the rounds already done.
    needs_only_mean : bool
        Declares that a strategy's own ``aggregate_train`` is right when every reply holds the
        weighted mean.
    patience : float
        Seconds to wait for missing nodes, and for a blinder's answer.
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        reveal: str = "never",
        min_cohort: int = 3,
        cipher: str = "auto",
        key_bits: int = 3072,
        incentives: Incentives | None = None,
        resume: bool | str = False,
        needs_only_mean: bool = False,
        patience: float = 180,
    ) -> None:
        if not isinstance(strategy, Strategy):
            raise ConfigError(
                "Wrap an instance of a flwr.serverapp.strategy class, such as FedAvg(). For a "
                "strategy from flwr.server.strategy, use BlindedPaillierWorkflow."
            )
        if type(strategy).start is not Strategy.start:
            raise ConfigError(
                f"{type(strategy).__name__} has its own start(), which would not run. Move that "
                "logic into configure_train, or into evaluate_fn."
            )
        self.strategy = strategy
        self._options = Options(
            reveal, min_cohort, cipher, key_bits, incentives, resume, needs_only_mean, patience
        )
        self._needs = examine(strategy, "aggregate_train", self._options)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: EvaluateFn | None = None,
    ) -> Result:
        """Train, with the arguments and the result of Flower's `Strategy.start`.

        ``evaluate_fn`` sees the initial model and those that ``reveal`` allows. With
        ``reveal="never"`` the result's arrays cannot be read: see `flower_ppfl.load_model`.

        Raises
        ------
        TrainingError
            If nodes are missing or refuse the run, or if no round succeeds.
        """
        if evaluate_fn:
            self._options.require_central_evaluation()
        configs = {Phase.TRAIN: train_config, Phase.EVALUATE: evaluate_config}
        inner = MessageApiStrategy(
            self.strategy,
            self._needs,
            grid,
            self._options.patience,
            {phase: ConfigRecord() if c is None else c for phase, c in configs.items()},
            evaluate_fn,
        )
        logger.info("Starting %s under blinded Paillier encryption:", type(self.strategy).__name__)
        self.summary()
        started = time.time()
        with open_run(self._options, inner, grid, to_arrays(initial_arrays), timeout) as run:
            run.enrol(num_rounds)
            if run.first_round == 1:
                run.evaluate_centrally(0)
            for number in range(run.first_round, num_rounds + 1):
                logger.info("")
                logger.info("[ROUND %s/%s]", number, num_rounds)
                run.play(number)
            run.finish(num_rounds)
            inner.result.arrays = run.model
        logger.info("")
        logger.info("Strategy execution finished in %.2fs", time.time() - started)
        for line in str(inner.result).splitlines():
            logger.info("\t%s", line)
        return inner.result

    def summary(self) -> None:
        """Log who can read what, and the wrapped strategy's settings."""
        for line in self._options.who_reads_what():
            logger.info("\t├── %s", line)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> NoReturn:
        raise _not_stepwise()

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> NoReturn:
        raise _not_stepwise()

    configure_evaluate = configure_train
    aggregate_evaluate = aggregate_train


def _not_stepwise() -> ConfigError:
    return ConfigError(
        "A round takes BlindedPaillierStrategy several trips, so it must be the outermost "
        "strategy. Put other wrappers inside it, and call its start()."
    )
