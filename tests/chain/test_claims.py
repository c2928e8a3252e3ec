import stat
import subprocess
import sys
from dataclasses import replace

import eth_account
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.hashes import SHA256
from eth_account.messages import encode_typed_data
from eth_utils import to_checksum_address
from hypothesis import given
from hypothesis import strategies as st

from flower_ppfl.chain.accounts import Signer, node_account, parse_address
from flower_ppfl.chain.claims import Claim, Claimant, Offer, Receipt, load_receipts
from flower_ppfl.errors import ConfigError, DataError, MalformedError, StorageError
from tests.chain.tools import SAMPLES

OFFER = Offer(31337, bytes(range(20)), 10**18)
PAYEE = "0x5aAeb6053F3E94C9b9A09f33669435E7Ef1BeAed"  # From EIP-55.


@given(st.integers(1, 2**255), st.binary(min_size=32, max_size=32))
def test_signatures_equal_those_of_openssl_which_made_the_stored_receipts(scalar, digest):
    key = ec.derive_private_key(scalar, curve := ec.SECP256K1())
    algorithm = ec.ECDSA(utils.Prehashed(SHA256()), deterministic_signing=True)
    r, s = utils.decode_dss_signature(key.sign(digest, algorithm))
    signature = Signer(scalar.to_bytes(32)).sign(digest)
    assert signature[:64] == r.to_bytes(32) + min(s, curve.group_order - s).to_bytes(32)


def test_a_claim_is_standard_typed_data(tmp_path):
    claimant = Claimant(tmp_path, {"ppfl-payout-address": PAYEE})
    claim = Claim.decode(claimant.claim(OFFER.encode(), 2**64 - 1, 3, np.int32(600)))
    address = node_account(tmp_path).address
    members = {
        "run": ("uint64", 2**64 - 1),
        "round": ("uint32", 3),
        "account": ("address", address),
        "payee": ("address", PAYEE),
        "dataSize": ("uint64", 600),
        "rate": ("uint128", 10**18),
    }
    message = encode_typed_data(
        {
            "name": "RewardRegistry",
            "version": "1",
            "chainId": 31337,
            "verifyingContract": to_checksum_address(OFFER.contract),
        },
        {"Claim": [{"name": name, "type": kind} for name, (kind, _) in members.items()]},
        {name: value for name, (_, value) in members.items()},
    )
    assert eth_account.Account.recover_message(message, signature=claim.signature) == address


def test_a_node_keeps_its_account_and_hides_its_key(tmp_path):
    account = node_account(tmp_path)
    assert to_checksum_address(Claimant(tmp_path, {}).account()) == account.address
    assert node_account(tmp_path / "other").address != account.address
    assert stat.S_IMODE((tmp_path / "chain-account.json").stat().st_mode) == 0o600
    assert account.secret().hex() not in repr(account)


def test_a_missing_or_damaged_account_is_named_and_never_replaced(tmp_path):
    with pytest.raises(StorageError, match="no chain-account"):
        node_account(tmp_path, create=False)
    path = tmp_path / "chain-account.json"
    path.write_text(text := '{"format": "flower-ppfl/chain-account", "version": 1, "secret": "00"}')
    with pytest.raises(StorageError, match="damaged"):
        node_account(tmp_path)
    assert path.read_text() == text


@pytest.mark.parametrize("text", [PAYEE, PAYEE.lower(), PAYEE.upper(), f" {PAYEE[2:]}\n"])
def test_an_address_may_be_spelt_in_the_usual_ways(text):
    assert parse_address(text) == PAYEE


@pytest.mark.parametrize(
    ("payout", "cause"),
    [
        (PAYEE[:-1] + "e", "checksum"),
        (PAYEE[:-1], "40 hex digits"),
        (int(PAYEE, 16), "in quotes"),
        ("0x" + "0" * 40, "zero address"),
        ("0x" + "ab" * 32, "40 hex digits"),
    ],
)
def test_a_bad_payout_address_is_refused_and_not_quoted(tmp_path, payout, cause):
    with pytest.raises(ConfigError, match=f"ppfl-payout-address.*{cause}") as error:
        Claimant(tmp_path, {"ppfl-payout-address": payout})
    assert str(payout) not in str(error.value)


@pytest.mark.parametrize("offer", [b"", b"10 points", OFFER.encode() + b"x", bytes(60)])
def test_the_offer_of_another_scheme_gets_no_claim(tmp_path, offer):
    assert Claimant(tmp_path, {}).claim(offer, 1, 1, 10) == b""


@pytest.mark.parametrize("numbers", [(-1, 1, 1), (1, 2**32, 1)])
def test_numbers_that_do_not_fit_are_refused(tmp_path, numbers):
    with pytest.raises(DataError):
        Claimant(tmp_path, {}).claim(OFFER.encode(), *numbers)


@given(st.integers(0, 260), st.integers(0, 3), st.binary(max_size=3))
def test_whatever_parses_encodes_to_the_same_bytes(position, cut, patch):
    good = Receipt(Claim(OFFER, 1, 2, bytes(20), bytes(20), 3, bytes(65)), bytes(65)).encode()
    data = good[:position] + patch + good[position + cut :]
    try:
        receipt = Receipt.decode(data)
    except MalformedError:
        assert data != good
    else:
        assert receipt.encode() == data


def test_a_node_keeps_one_receipt_for_each_claim_that_it_made(tmp_path):
    claimant, coordinator = Claimant(tmp_path, {}), Signer.generate()
    claim = Claim.decode(claimant.claim(OFFER.encode(), 7, 1, 10)).for_one_record()
    receipt = claim.receipt_from(coordinator)
    invented = replace(claim, server_round=2).receipt_from(coordinator)
    spoilt = replace(receipt, signature=bytes(65))
    for data in (b"", b"junk", invented.encode(), receipt.encode(), spoilt.encode()):
        claimant.keep_receipt(data)
    assert load_receipts(tmp_path) == [receipt]


def test_a_claim_in_version_2_opens():
    claim = Claim.decode(data := bytes.fromhex((SAMPLES / "claim-2.hex").read_text()))
    assert (claim.data_size, claim.encode()) == (50, data)
    for each in (claim, claim.for_one_record()):
        assert each.signed_by(Signer(bytes([1]) * 32)).signature == each.signature


def test_a_node_loads_no_signing_library_before_it_claims_and_never_web3():
    code = (
        "import sys\n"
        "wanted = {'eth', 'eth_account', 'eth_keys', 'web3'}\n"
        "from flower_ppfl.clients import BlindedPaillierMod\n"
        "print(*wanted & sys.modules.keys())\n"
        "import flower_ppfl.chain.claims\n"
        "print(*wanted & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\neth_keys\n"
