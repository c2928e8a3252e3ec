"""Uploads that the server must refuse, and aggregates that a node must."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from flower_ppfl.core.ciphers.checksum import Checksum
from flower_ppfl.core.ciphers.cipher import decrypt_ciphertexts
from flower_ppfl.core.ciphers.paillier import encryption
from flower_ppfl.core.ciphers.paillier.keys import generate_key
from flower_ppfl.core.ciphers.sizing import Width, choose_sizing
from flower_ppfl.errors import DataError, MalformedError, VerificationError
from tests.ciphers.rounds import CIPHERS, Round, from_numbers, to_numbers

MODEL = {"w": np.linspace(-1, 1, 60)}


@pytest.fixture(params=CIPHERS)
def attempt(request):
    attempt = Round(request.param, MODEL)
    attempt.uploads = [attempt.join(MODEL, weight) for weight in (1, 2)]
    return attempt


def with_ciphertext(attempt, data, index, change):
    """Return the bytes with one of their Paillier ciphertexts changed."""
    start = len(data) - attempt.cipher.blinded_count * attempt.key.public.ciphertext_size
    numbers = to_numbers(attempt.key, data[start:])
    numbers[index] = change(numbers[index])
    return data[:start] + from_numbers(attempt.key, numbers)


def plus(attempt, data, index, amount):
    n = attempt.key.public.n
    return with_ciphertext(attempt, data, index, lambda c: c * (1 + amount * n) % n**2)


def test_a_malformed_upload_leaves_no_trace(attempt):
    before, upload, key = attempt.aggregate(), attempt.uploads[0], attempt.key
    numbers = (0, key.p, key.public.n, key.public.nsquare, key.public.nsquare + 1)
    malformed = [with_ciphertext(attempt, upload, -1, lambda _, x=x: x) for x in numbers]
    for data in (b"", upload[:-1], upload + b"\0", *malformed):
        with pytest.raises(MalformedError):
            attempt.total.add(data)
    assert attempt.aggregate() == before
    np.testing.assert_allclose(attempt.decrypt()["w"], MODEL["w"], rtol=0, atol=1e-7)


def test_the_sum_lets_an_upload_go(attempt):
    upload = attempt.encrypt(MODEL)
    references = sys.getrefcount(upload)
    attempt.total.add(upload)
    assert sys.getrefcount(upload) == references


def test_every_fault_gives_one_and_the_same_error(attempt):
    good, square = attempt.aggregate(), attempt.key.public.nsquare
    doubled = attempt.cipher.start_sum()
    for upload in (*attempt.uploads, attempt.uploads[0]):
        doubled.add(upload)
    faults = [
        {"aggregate": good[:-1]},
        {"aggregate": bytes(len(good))},
        {"aggregate": b"\xff" * len(good)},
        {"aggregate": attempt.uploads[0]},
        {"aggregate": doubled.unblind(attempt.z)},
        {"aggregate": attempt.total.unblind([0] * len(attempt.z))},
        {"aggregate": with_ciphertext(attempt, good, 0, lambda c: square - c)},
        {"aggregate": plus(attempt, good, 0, 1)},
        {"aggregate": plus(attempt, good, -1, 1)},
        {"aggregate": plus(attempt, good, -1, 1 << 2000)},
        {"aggregate": plus(attempt, good, 0, 1 << 2044)},
        {"check_mask": attempt.check_mask + 1},
        {"check_key": bytes(32)},
        {"weights": []},
        {"weights": [1, 0.5]},
        {"weights": [4, -1]},
        {"weights": [1, float("nan")]},
        {"weights": [1, 1e10]},
        {"weights": [1] * 1025},
    ]
    if attempt.cipher.name == "hybrid":
        faults.append({"context": bytes(32)})
    errors = set()
    for fault in faults:
        with pytest.raises(VerificationError) as raised:
            attempt.decrypt(**fault)
        errors.add((str(raised.value), raised.value.__context__))
    assert len(errors) == 1


def test_a_failed_subgroup_check_skips_no_work(attempt, monkeypatch):
    calls, of = [], Checksum.of
    monkeypatch.setattr(Checksum, "of", lambda *call: calls.append(call[1]) or of(*call))
    attempt.decrypt()
    honest = calls.copy()
    with pytest.raises(VerificationError):
        attempt.decrypt(with_ciphertext(attempt, attempt.aggregate(), 0, lambda _: 2))
    assert calls == honest * 2 != []


def test_a_right_plaintext_outside_the_subgroup_is_refused(attempt, monkeypatch):
    decrypt = encryption.decrypt
    monkeypatch.setattr(encryption, "decrypt", lambda *call: (decrypt(*call)[0], False))
    with pytest.raises(VerificationError):
        attempt.decrypt()


@pytest.mark.parametrize(
    "changes",
    [{0: 1}, {8199: -1}, {5: 2**31}, {5: -(2**63)}, {3: 1, 4: -1}, {3: 1, 4099: -1}],
    ids=["first", "last", "middle bit", "top bit", "within a row", "across rows"],
)
def test_small_and_cancelling_changes_to_masked_values_are_caught(changes):
    model = {"w": np.zeros(8200)}
    attempt = Round("hybrid", model)
    attempt.join(model, 1e6)
    aggregate = bytearray(attempt.aggregate())
    np.frombuffer(aggregate, "<i8", 8200)[list(changes)] += list(changes.values())
    with pytest.raises(VerificationError):
        attempt.decrypt(bytes(aggregate))


def test_one_step_in_one_masked_value_is_caught():
    attempt = Round("hybrid", MODEL)
    attempt.join(MODEL)
    aggregate = bytearray(attempt.aggregate())
    np.frombuffer(aggregate, "<u4", 60, 8 * attempt.plan.words)[59] ^= 1 << 12
    with pytest.raises(VerificationError):
        attempt.decrypt(bytes(aggregate))


@pytest.mark.parametrize("name", CIPHERS)
@pytest.mark.parametrize("dtype", ["float16", "int8", "bool"])
def test_a_mean_that_its_dtype_cannot_hold_is_refused(name, dtype):
    honest = Round(name, {"w": np.zeros(1, dtype)})
    cheat = Round(name, {"w": np.zeros(1)})
    cheat.plan = replace(honest.plan, layout=cheat.plan.layout)
    cheat.join({"w": np.array([1e6])})
    assert cheat.decrypt()["w"] == 1e6
    with pytest.raises(VerificationError):
        honest.decrypt(cheat.aggregate(), weights=[1], check_mask=cheat.check_mask, **cheat.shared)


@pytest.mark.parametrize("name", CIPHERS)
def test_a_sizing_too_light_for_some_nodes_does_not_single_out_the_others(name):
    def opened(*weights):
        attempt = Round(name, MODEL, sizing=choose_sizing(Width.PLANNED, [100]))
        for weight in weights:
            attempt.join(MODEL, weight)
        data = attempt.aggregate()[attempt.cipher.ciphertexts_at :]
        return attempt.cipher.packing.unpack(decrypt_ciphertexts(attempt.key, data), range(60))[0]

    # The slots hold words or a ring key. Noise fills each to its top, and neither of those does.
    full = 2 ** (82 if name == "paillier" else 15)
    assert sum(abs(slot) > full for slot in opened(100)) == 0
    assert sum(abs(slot) > full for slot in opened(100, 1000)) > 5


def test_a_server_without_the_key_decodes_and_checks_the_mean(attempt):
    n = attempt.key.public.n
    blinded = decrypt_ciphertexts(attempt.key, attempt.total.blinded_ciphertexts())
    plaintexts = [(number - z) % n for number, z in zip(blinded, attempt.z, strict=True)]

    def decode(numbers):
        arguments = (attempt.plan, {}, memoryview(attempt.aggregate()), attempt.weights)
        return attempt.cipher.decode(
            numbers, *arguments, check_mask=attempt.check_mask, **attempt.shared
        )

    assert decode(plaintexts)["w"].tobytes() == attempt.decrypt()["w"].tobytes()
    for wrong in (blinded, plaintexts[1:], [plaintexts[0] + 1, *plaintexts[1:]]):
        with pytest.raises(VerificationError):
            decode(wrong)


def test_a_key_holder_decrypts_nothing_outside_the_subgroup(attempt):
    key, good = attempt.key, attempt.total.blinded_ciphertexts()
    for data in (good[:-1], good + from_numbers(key, [key.public.raw_encrypt(7)])):
        with pytest.raises(VerificationError):
            decrypt_ciphertexts(key, data)


def test_the_private_key_alone_finds_only_noise_in_an_upload(attempt):
    size = attempt.cipher.blinded_count * attempt.key.public.ciphertext_size
    first, second = (encryption.decrypt(attempt.key, u[-size:])[0] for u in attempt.uploads)
    n = attempt.key.public.n
    # Packed plaintexts, and their differences, would leave the top 7 bits of the modulus unused.
    numbers = [*first, *second, *(x - y for x, y in zip(first, second, strict=True))]
    assert max(min(x % n, -x % n) for x in numbers) > 2**2041


def test_encrypting_checks_its_arguments(attempt):
    with pytest.raises(DataError, match="'w' holds NaN"):
        attempt.encrypt({"w": MODEL["w"] * np.nan})
    with pytest.raises(ValueError, match="not for this cipher"):
        attempt.encrypt(MODEL, blinds=[1])
    attempt.key = generate_key(2048)
    with pytest.raises(ValueError, match="not for this cipher"):
        attempt.encrypt(MODEL)
