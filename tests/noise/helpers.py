import numpy as np
import torch
from flwr.app import Context, RecordDict

from flower_ppfl.clients.privacy import protect
from flower_ppfl.core import storage
from flower_ppfl.core.protocol.outcome import Outcome
from flower_ppfl.noise import Ledger

TRUE_COUNT = 4321


def context(run=1, node_config=None, run_config=None):
    return Context(run, 1, node_config or {}, RecordDict(), run_config or {})


def ledger():
    """The ledger of the node that has no node config."""
    return Ledger(storage.node_folder({}))


def protected(
    noise, train, received=None, *, training=True, min_cohort=3, training_id="", **config
):
    """What leaves a node whose function returns the arrays ``train()``, a count and a loss."""
    return protect(
        lambda: Outcome(TRUE_COUNT, TRUE_COUNT, train(), {"loss": 0.123}),
        noise=noise,
        context=context(**config),
        training=training,
        received={"w": np.zeros(1)} if received is None else received,
        min_cohort=min_cohort,
        training_id=training_id or str(context(**config).run_id),
    )


def as_array(tensor):
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy().copy()


def arrays_of(model):
    return {name: as_array(tensor) for name, tensor in model.state_dict().items()}


def linear(inputs):
    """A model at zero. With the mean output as the loss, a record's gradient is the record."""
    model = torch.nn.Linear(inputs, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def descend(model, optimizer, batches):
    for (x,) in batches:
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
