"""Train on a real SuperLink and SuperNodes on this machine, and check the result."""

import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
from app.regression import task
from federation import Config, Federation, FederationError

APP = Path(__file__).resolve().parent / "app"
TRAINERS = 3
ROUNDS = 2


def start_nodes(federation: Federation) -> dict[str, Config]:
    """Start three training nodes and a blinder, each pinned to the roster and to that blinder."""
    roles: dict[str, Config] = {f"factory-{i}": {"partition-id": i} for i in range(TRAINERS)}
    roles["blinder"] = {"ppfl-role": "blinder"}
    homes = {name: str(federation.folder / name) for name in roles}
    roster = str(federation.folder / "roster.json")
    keys = {
        name: federation.command("flower-ppfl", "identity", "--node", home).strip()
        for name, home in homes.items()
    }
    federation.command("flower-ppfl", "roster", roster, *(f"{n}={key}" for n, key in keys.items()))
    pins: Config = {
        "ppfl-roster": roster,
        "ppfl-blinders": "blinder",
        "ppfl-min-cohort": 3,
        "ppfl-max-reveal": "final",
    }
    configs: dict[str, Config] = {
        name: {"ppfl-home": homes[name], **pins, **role} for name, role in roles.items()
    }
    for name, config in configs.items():
        federation.start_node(name, config)
    return configs


def plain_fedavg(rounds: int) -> task.Vector:
    data = [task.load_data(partition) for partition in range(TRAINERS)]
    weights = np.zeros(task.FEATURES)
    for _ in range(rounds):
        updates = [task.fit(weights, x, y) for x, y in data]
        weights = np.average(updates, axis=0, weights=[len(x) for x, _ in data])
    return weights


def deploy(federation: Federation) -> None:
    print("Starting a SuperLink with TLS and node authentication.", flush=True)
    federation.start_superlink()
    print(f"Starting {TRAINERS} training nodes and a blinder.", flush=True)
    start_nodes(federation)
    output = federation.folder / "model.npy"
    run_id = federation.submit(APP, {"rounds": ROUNDS, "output": str(output)})
    print(f"Training for {ROUNDS} rounds, as run {run_id}.", flush=True)
    status = federation.wait_for_run(run_id)
    print(federation.run_log(run_id))
    if status != "finished:completed":
        raise FederationError(f"The run ended as {status}.")
    difference = np.abs(np.load(output) - plain_fedavg(ROUNDS)).max()
    if not difference <= ROUNDS * 1e-7:
        raise FederationError(f"The model is {difference:.1e} away from plain FedAvg's.")
    print(f"The run completed, and its model is within {difference:.1e} of plain FedAvg's.")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory() as folder, Federation(Path(folder)) as federation:
        try:
            deploy(federation)
        except FederationError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
