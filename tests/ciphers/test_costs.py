"""What users are told that a round costs, and the memory that it takes."""

import tracemalloc

import numpy as np
import pytest

from flower_ppfl.core.ciphers.cipher import MAX_WORDS, choose_cipher, describe_cipher, make_cipher
from flower_ppfl.core.ciphers.paillier import encryption
from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from flower_ppfl.core.ciphers.units import estimate_text, size_text
from flower_ppfl.errors import ConfigError, MalformedError
from tests.ciphers.rounds import Round, shared_key


def test_sizes_and_estimates_take_the_unit_that_suits_them():
    sizes = [0, 768, 999, 1000, 525_312, 999_999, 140_417_664, 26 * 10**12]
    assert " / ".join(map(size_text, sizes)) == (
        "0 B / 768 B / 999 B / 1 kB / 525 kB / 1 MB / 140 MB / 26 TB"
    )
    assert " / ".join(map(estimate_text, [0.002, 1.27, 89.9, 584, 40_000])) == (
        "under 0.1 s / about 1.3 s / about 90 s / about 9.7 min / about 11.1 h"
    )


def test_only_a_slow_paillier_round_gets_the_advice(monkeypatch):
    monkeypatch.setattr(encryption, "seconds_per_ciphertext", lambda _: 0.002)

    public = shared_key(3072).public
    assert describe_cipher("paillier", 11_700_000, public).endswith(
        "83.2 MB each way and about 3.6 min of CPU. The first upload takes about 250 MB. "
        'cipher="hybrid" is far faster.'
    )
    assert describe_cipher("paillier", 6, public).endswith("takes about 768 B.")
    assert describe_cipher("hybrid", 2**31, public).endswith("takes about 25.8 GB.")


def test_choosing_a_cipher():
    assert choose_cipher("auto", 32_768) == choose_cipher("paillier", 10**8) == "paillier"
    assert choose_cipher("auto", 32_769) == choose_cipher("hybrid", 1) == "hybrid"
    with pytest.raises(ConfigError, match='Choose "auto", "paillier" or "hybrid"'):
        choose_cipher("ckks", 1)
    with pytest.raises(MalformedError, match="words"):
        make_cipher("hybrid", MAX_WORDS + 1, shared_key().public)


def traced(work):
    """Return what the work returns, and the most memory that it held."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_each_step_holds_little_more_than_its_result(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    size, buffers = 24_000_000, 9_000_000

    def mapped(name, value):
        np.save(tmp_path / name, np.full(size // 4, value, np.float32))
        return {"w": np.load(tmp_path / name, mmap_mode="r")}

    start, last, reply = mapped("a.npy", 1), mapped("b.npy", 1.125), mapped("c.npy", 1.25)
    sizing, _ = choose_sizing(Width.PLANNED, [1] * 3), shared_key()
    attempt, peak = traced(lambda: Round("hybrid", reply, sizing=sizing, start=start, last=last))
    assert peak < 1.05 * size
    upload, peak = traced(lambda: attempt.encrypt(reply))
    assert len(upload) < 1.01 * size and peak < size + buffers

    def add_up():
        total = attempt.cipher.start_sum()
        for _ in range(3):
            total.add(upload)
        return total.unblind(attempt.z)

    aggregate, peak = traced(add_up)
    assert peak < 1.05 * size
    mean, peak = traced(lambda: attempt.decrypt(aggregate, weights=[1] * 3))
    assert peak < size + buffers
    assert np.abs(mean["w"] - 1.25).max() <= 2**-23
