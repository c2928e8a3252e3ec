"""A large model on Flower's own simulation engine."""

from pathlib import Path

import numpy as np
import pytest

from flower_ppfl.demo.superlink import command_for
from flower_ppfl.demo.supervisor import require_success, supervised
from tests.apps import journal
from tests.flower import resnet


@pytest.mark.long
def test_resnet_18_matches_fedavg_after_two_rounds(ppfl_home, tmp_path):
    output = tmp_path / "model.npz"
    command = command_for(resnet.__name__, resnet.NODES, {"output": str(output)})
    with supervised(command, ppfl_home, PYTHONPATH=str(Path(__file__).parents[2])) as child:
        require_success(child, ppfl_home)

    model = resnet.initial()
    learnt = [array for name, array in model.items() if name.endswith(("weight", "bias"))]
    assert (len(model), sum(array.size for array in learnt)) == (122, 11_689_512)
    for number in range(1, resnet.ROUNDS + 1):
        updates = [resnet.update(node, number, model) for node in range(resnet.NODES)]
        for name, array in model.items():
            mean = np.average([u[name].astype(np.float64) for u in updates], 0, [10, 20, 30])
            model[name] = np.asarray(mean if array.shape else np.rint(mean), array.dtype)

    assert journal().cipher == "hybrid"
    with np.load(output) as result:
        assert list(result) == list(model)
        for name, array in model.items():
            assert (result[name].dtype, result[name].shape) == (array.dtype, array.shape)
            # Each round may differ by 1e-7, by one step of float32, and by the dither of values
            # that are larger than their mean.
            np.testing.assert_allclose(result[name], array, rtol=3 * 2**-23, atol=4e-7)
