"""One round of each homomorphic library that ``peers.py`` compares.

Every node sends the same model, so the mean should be that model. A node's time covers encoding,
encrypting and serialising its update, and loading, decrypting and decoding the sum. Making keys,
and any table that a peer builds with them, is not counted.
"""

import functools
import operator
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import phe
from numpy.typing import NDArray

from flower_ppfl.core.ciphers.layout import Arrays
from flower_ppfl.core.ciphers.paillier.keys import generate_key
from flower_ppfl.core.ciphers.paillier.packing import Packing

NODES = 5
KEY_BITS = 3072
# SecAgg+ is most exact when every weight is its max_weight, which is this by default.
WEIGHT = 1000
# A slot is as wide as the lane that ours takes, and still holds the sum of five models.
_SLOT_BITS = 28
_FRACTION_BITS = 21
_ERROR_LIMIT = 1e-4

_Result = TypeVar("_Result")
_key = functools.cache(lambda: generate_key(KEY_BITS))


@dataclass(frozen=True)
class Outcome:
    node_seconds: float
    server_seconds: float
    upload_bytes: int
    mean: NDArray[Any]


def timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    """Return what ``work`` returns, and the CPU seconds that it took on all threads."""
    start = time.process_time()
    return work(), time.process_time() - start


def flatten(arrays: Iterable[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(list(arrays))


def checked_error(outcome: Outcome, model: Arrays) -> float:
    """Return the mean's largest error. A scheme that is fast but wrong stops the benchmark."""
    error = float(np.abs(outcome.mean - flatten(model.values())).max())
    if not error < _ERROR_LIMIT:
        raise SystemExit(f"The mean is wrong: it is off by {error}.")
    return error


def _homomorphic(
    model: Arrays,
    encrypt: Callable[[NDArray[Any]], list[bytes]],
    add: Callable[[list[bytes]], bytes],
    decrypt: Callable[[list[bytes], int], Any],
) -> Outcome:
    values = flatten(model.values())
    upload, encrypting = timed(lambda: encrypt(values))
    aggregate, server = timed(lambda: [add([part] * NODES) for part in upload])
    mean, decrypting = timed(lambda: np.asarray(decrypt(aggregate, values.size)) / NODES)
    return Outcome(encrypting + decrypting, server, sum(map(len, upload)), mean)


def _packed(
    model: Arrays,
    encrypt: Callable[[int], bytes],
    add: Callable[[list[bytes]], bytes],
    decrypt: Callable[[bytes], int],
) -> Outcome:
    """Give a Paillier library our packing. Its ``decrypt`` returns signed plaintexts."""
    packing = Packing(_key().public, _SLOT_BITS, 0)

    def encrypt_all(values: NDArray[Any]) -> list[bytes]:
        integers = np.rint(values * 2.0**_FRACTION_BITS).astype(np.int64).tolist()
        return [encrypt(plaintext) for plaintext in packing.pack(integers)]

    def decrypt_all(parts: list[bytes], count: int) -> Any:
        integers, _ = packing.unpack([decrypt(part) for part in parts], range(count))
        return np.array(integers) / 2**_FRACTION_BITS

    return _homomorphic(model, encrypt_all, add, decrypt_all)


@functools.cache
def _phe_keys() -> Any:
    return phe.generate_paillier_keypair(n_length=KEY_BITS)


def _phe_bytes(number: Any) -> bytes:
    return bytes(number.ciphertext(be_secure=False).to_bytes(KEY_BITS // 4))


def _phe_number(data: bytes, exponent: int = 0) -> Any:
    return phe.EncryptedNumber(_phe_keys()[0], int.from_bytes(data), exponent)


def _phe_add(parts: list[bytes]) -> bytes:
    return _phe_bytes(functools.reduce(operator.add, map(_phe_number, parts)))


def phe_by_value(model: Arrays) -> Outcome:
    public, private = _phe_keys()
    # One precision for all, so that no exponent travels and the server need not align any.
    precision = 2.0**-_FRACTION_BITS
    exponent = phe.EncodedNumber.encode(public, 0.0, precision).exponent
    return _homomorphic(
        model,
        lambda values: [_phe_bytes(public.encrypt(x, precision)) for x in values.tolist()],
        _phe_add,
        lambda parts, _: [private.decrypt(_phe_number(part, exponent)) for part in parts],
    )


def phe_packed(model: Arrays) -> Outcome:
    public, private = _phe_keys()
    return _packed(
        model,
        lambda plaintext: _phe_bytes(public.encrypt(plaintext)),
        _phe_add,
        lambda part: private.decrypt(_phe_number(part)),
    )


def heu_packed(model: Arrays) -> Outcome:
    import heu

    kit = heu.phe.setup(heu.phe.SchemaType.ZPaillier, KEY_BITS)
    encryptor, evaluator, decryptor = kit.encryptor(), kit.evaluator(), kit.decryptor()
    load = heu.phe.Ciphertext.load_from
    return _packed(
        model,
        lambda plaintext: encryptor.encrypt_raw(plaintext).serialize(),
        lambda parts: functools.reduce(evaluator.add, map(load, parts)).serialize(),
        lambda part: decryptor.decrypt_raw(load(part)),
    )


def fate_packed(model: Arrays) -> Outcome:
    from fate_utils import paillier

    private, public, coder = paillier.keygen(KEY_BITS)
    layout = _SLOT_BITS, KEY_BITS // _SLOT_BITS, _FRACTION_BITS
    # FATE packs only values that are not negative.
    offset = 8.0

    def load(data: bytes) -> Any:
        vector = paillier.CiphertextVector.zeros(0)
        vector.__setstate__(data)
        return vector

    def encrypt(values: NDArray[Any]) -> list[bytes]:
        packed = coder.pack_floats((values.astype(np.float64) + offset).tolist(), *layout)
        return [bytes(public.encrypt_encoded(packed, True).__getstate__())]

    def add(parts: list[bytes]) -> bytes:
        total = functools.reduce(lambda x, y: x.add(public, y), map(load, parts))
        return bytes(total.__getstate__())

    def decrypt(parts: list[bytes], count: int) -> Any:
        packed = private.decrypt_to_encoded(load(parts[0]))
        return np.array(coder.unpack_floats(packed, *layout, count)) - NODES * offset

    return _homomorphic(model, encrypt, add, decrypt)


def tenseal_ckks(model: Arrays) -> Outcome:
    import tenseal

    degree = 4096
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS,
        degree,
        coeff_mod_bit_sizes=[60, 49],
        # Every node holds the secret key, as ours do, and encrypting with it is faster.
        encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
        n_threads=1,
    )
    context.global_scale = 2**40
    load = functools.partial(tenseal.ckks_vector_from, context)
    return _homomorphic(
        model,
        lambda values: [
            tenseal.ckks_vector(context, part).serialize()
            for part in np.split(values, range(degree // 2, values.size, degree // 2))
        ],
        lambda parts: functools.reduce(operator.iadd, map(load, parts)).serialize(),
        lambda parts, _: flatten(np.array(load(part).decrypt()) for part in parts),
    )
