"""``flower-ppfl bench``: what a round costs on this machine."""

import argparse
import contextlib
import json
import re
import secrets
import sys
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TypeVar

import numpy as np

from flower_ppfl.core.ciphers.cipher import choose_cipher, make_cipher
from flower_ppfl.core.ciphers.encoding import MAX_NODES, Arrays
from flower_ppfl.core.ciphers.keys import PrivateKey, generate_key
from flower_ppfl.core.ciphers.layout import MAX_PARAMETERS, Layout
from flower_ppfl.core.ciphers.units import estimate_text, size_text
from flower_ppfl.core.protocol import blinding, wire
from flower_ppfl.core.protocol.messages import Attempt, Phase, Reveal, Share, Terms, Ticket
from flower_ppfl.core.protocol.models import body_digest
from flower_ppfl.errors import ConfigError

_Result = TypeVar("_Result")

_BLINDERS = 2
_WEIGHT = 1000.0
# The size of a 256-channel 3x3 convolution.
_ARRAY_SIZE = 589_824
_ANNOUNCED_SECONDS = 10


@dataclass(frozen=True)
class Cost:
    """One party's cost for a round. The peak leaves out the model that a node has trained."""

    cpu_seconds: float
    wall_seconds: float
    sent_bytes: int
    received_bytes: int
    peak_bytes: int


def random_model(parameters: int) -> Arrays:
    generator = np.random.default_rng(0)
    return {
        str(start): generator.standard_normal(min(_ARRAY_SIZE, parameters - start), np.float32)
        for start in range(0, parameters, _ARRAY_SIZE)
    }


class Rehearsal:
    """Each party's arithmetic and hashing for one round, without Flower, disk or signatures.

    One node stands for all: the server adds its upload once for each.
    """

    def __init__(self, model: Arrays, nodes: int, cipher: str, key: PrivateKey) -> None:
        layout = Layout.of(model)
        self.cipher = make_cipher(choose_cipher(cipher, layout.size), layout, key.public)
        self._model, self._stored_key = model, key.to_bytes()
        self._group_secret = secrets.token_bytes(32)
        self._secrets = [secrets.token_bytes(32) for _ in range(_BLINDERS)]
        self._cohort = [Share(bytes(32), bytes(16), _WEIGHT)] * nodes
        terms = Terms(
            bytes(16), 0, Reveal.NEVER, 2, self.cipher.name, key.public.bits, layout.size, bytes(32)
        )
        self._attempt = Attempt(terms, bytes(16), 1, Phase.TRAIN, 1, bytes(32), 1, (), 0)
        self._check_key = blinding.check_key(self._group_secret, self._attempt)

    def upload(self) -> bytes:
        upload = self.cipher.encrypt(
            PrivateKey.from_bytes(self._stored_key),
            self._model,
            _WEIGHT,
            context=self._attempt.id,
            blinds=self._factors(self._secrets),
            check_key=self._check_key,
            pad=blinding.check_pad(self._group_secret, self._attempt, self._cohort[:1]),
        )
        body_digest(upload)
        return upload

    def answer(self, blinder: int) -> bytes:
        secret = self._secrets[blinder]
        for share in self._cohort:
            blinding.ticket_mac(secret, self._attempt, share, 1.0)
        z = self._factors([secret] * len(self._cohort))
        return blinding.pack_residues(z, self.cipher.public_key.n)

    def aggregate(self, upload: bytes, answers: list[bytes]) -> bytes:
        total = self.cipher.start_sum()
        for _ in self._cohort:
            body_digest(upload)
            total.add(upload)
        shape = self.cipher.blinded_count, self.cipher.public_key.n
        factors = (blinding.unpack_residues(answer, *shape) for answer in answers)
        aggregate = total.unblind(blinding.add_vectors(factors, *shape))
        body_digest(aggregate)
        return aggregate

    def node_round(self, aggregate: bytes) -> Arrays:
        """Open the global model and make the next upload. Return the model."""
        body_digest(aggregate)
        mean = self.cipher.decrypt(
            PrivateKey.from_bytes(self._stored_key),
            aggregate,
            [share.weight for share in self._cohort],
            context=self._attempt.id,
            check_key=self._check_key,
            pad=blinding.check_pad(self._group_secret, self._attempt, self._cohort),
        )
        self.upload()
        return mean

    def costs(self) -> dict[str, Cost]:
        upload = self.upload()
        answers = [self.answer(blinder) for blinder in range(_BLINDERS)]
        aggregate = self.aggregate(upload, answers)
        size, nodes, answer = self.cipher.size, len(self._cohort), len(answers[0])
        question = nodes * len(wire.encode(Ticket(self._cohort[0], 1.0, (bytes(32),) * _BLINDERS)))
        return {
            "node": _cost(lambda: self.node_round(aggregate), size, size, held=size),
            "server": _cost(
                lambda: self.aggregate(upload, answers),
                nodes * size + _BLINDERS * question,
                nodes * size + _BLINDERS * answer,
                held=size,
            ),
            "blinder": _cost(lambda: self.answer(0), answer, question, held=question),
        }

    def _factors(self, blinding_secrets: list[bytes]) -> list[int]:
        sources = [(secret, self._cohort[0].nonce) for secret in blinding_secrets]
        count, n = self.cipher.blinded_count, self.cipher.public_key.n
        return blinding.summed_factors(sources, self._attempt, "model", count, n)


def timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    """Return what ``work`` returns, and the CPU seconds that it took on all threads."""
    start = time.process_time()
    return work(), time.process_time() - start


def _cost(work: Callable[[], object], sent: int, received: int, *, held: int) -> Cost:
    """Measure ``work``. ``held`` is the size of its input, which exists before it starts."""
    start = time.perf_counter()
    cpu = timed(work)[1]
    wall = time.perf_counter() - start
    # Tracing slows the work down, so it gets a run of its own.
    tracemalloc.start()
    try:
        work()
        return Cost(cpu, wall, sent, received, held + tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parameters",
        type=count,
        default=1_000_000,
        metavar="N",
        help="float32 values in the model, such as 24604 or 11.7M (default: 1M)",
    )
    parser.add_argument("--nodes", type=count, default=10, metavar="N", help="default: 10")
    parser.add_argument("--cipher", choices=["auto", "paillier", "hybrid"], default="auto")
    parser.add_argument("--key-bits", type=int, default=3072, metavar="N", help="default: 3072")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")


def count(text: str) -> int:
    """Read a whole number, written as 24604, 24,604, 65k or 11.7M."""
    exponent = {"k": "e3", "m": "e6"}.get(text[-1:].lower(), "")
    digits = re.sub(r",(?=\d{3}(?!\d))", "", text[:-1] if exponent else text)
    with contextlib.suppress(ValueError):
        if (number := float(digits + exponent)).is_integer():
            return int(number)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 24604 or 11.7M")


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.parameters <= MAX_PARAMETERS:
        raise ConfigError(f"--parameters must be from 1 to {MAX_PARAMETERS:,}.")
    if not 2 <= args.nodes <= MAX_NODES:
        raise ConfigError(f"--nodes must be from 2 to {MAX_NODES:,}.")
    key = generate_key(args.key_bits)
    rehearsal = Rehearsal(random_model(args.parameters), args.nodes, args.cipher, key)
    if (seconds := rehearsal.cipher.expected_seconds()) > _ANNOUNCED_SECONDS:
        print(f"A node needs {estimate_text(seconds)} a round. Measuring two...", file=sys.stderr)
    costs = rehearsal.costs()
    if args.json:
        settings = {name: getattr(args, name) for name in ("parameters", "nodes", "key_bits")}
        parties = {party: asdict(cost) for party, cost in costs.items()}
        print(json.dumps({**settings, "cipher": rehearsal.cipher.name, **parties}))
        return 0
    print(
        f"One round of {args.parameters:,} parameters on {args.nodes:,} nodes "
        f"({rehearsal.cipher.name} cipher, {args.key_bits}-bit key, {_BLINDERS} blinders)\n"
    )
    row = "{:8}{:>11}{:>11}{:>11}{:>11}{:>13}".format
    print(row("", "CPU", "wall", "sends", "receives", "peak memory"))
    for party, cost in costs.items():
        sizes = map(size_text, (cost.sent_bytes, cost.received_bytes, cost.peak_bytes))
        print(row(party, f"{cost.cpu_seconds:.3f} s", f"{cost.wall_seconds:.3f} s", *sizes))
    print("\nTraining, Flower's transport and the disk are not counted, nor is GMP's memory.")
    return 0
