"""The ServerApp. It pays a token for each record and round, and never reads the model."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.clients import starting_model
from flower_ppfl.strategies import BlindedPaillierStrategy, ContractRewards

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = BlindedPaillierStrategy(FedAvg(), incentives=ContractRewards(rate=1))
    rounds = int(context.run_config["num-server-rounds"])
    strategy.start(grid, starting_model(Path(__file__).parents[1] / "factory.toml"), rounds)
