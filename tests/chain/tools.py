"""A real chain node, a proxy that misbehaves in front of it, and nodes to be paid."""

import json
import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests
from eth_utils import to_checksum_address

from flower_ppfl.chain import connection
from flower_ppfl.chain.accounts import Signer
from flower_ppfl.chain.claims import Claimant
from flower_ppfl.chain.contract import Contract
from flower_ppfl.strategies import Contribution, Participant

ROOT = Path(__file__).parents[2]
CONTRACTS = ROOT / "contracts"
SAMPLES = ROOT / "tests" / "samples" / "chain"


def npm_file(pattern):
    found = next((CONTRACTS / "node_modules").glob(pattern), None)
    if found is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("the chain tools are not installed: run `npm ci --prefix contracts`")
    return found


class Anvil:
    def __init__(self, url):
        self.url, self._session = url, requests.Session()
        self._session.trust_env = False  # Looking for proxies takes longer than a request.

    def forward(self, request):
        return self._session.post(self.url, json=request, timeout=30).json()

    def __call__(self, method, *params):
        reply = self.forward({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        assert "error" not in reply, reply
        return reply["result"]

    def funded_account(self):
        account = Signer.generate()
        self("anvil_setBalance", account.address, hex(10**24))
        return account


@contextmanager
def run_anvil(*options):
    command = [npm_file("@foundry-rs/anvil-*/bin/anvil"), "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as process:
        drain = threading.Thread(target=process.stdout.read)
        try:
            line = next(line for line in process.stdout if line.startswith("Listening on"))
            drain.start()
            yield Anvil(f"http://{line.split()[-1]}")
        finally:
            process.kill()
            if drain.is_alive():
                drain.join()


class Proxy(ThreadingHTTPServer):
    """Passes requests on, except where `faults` has a function for the method, or for "*".

    A fault gets the request and returns a reply, an HTTP status, a pair of status and reply, or
    None to drop the connection.
    """

    def __init__(self, anvil):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.forward = anvil.forward
        self.faults = {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, *_):
        """A client that has timed out closes its connection."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        faults = self.server.faults
        reply = (faults.get("*") or faults.get(request["method"], self.server.forward))(request)
        if isinstance(reply, int):
            self.send_error(reply)
        elif reply is not None:
            status, reply = reply if isinstance(reply, tuple) else (200, reply)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def answer(result):
    return lambda request: {"jsonrpc": "2.0", "id": request["id"], "result": result}


def refuse(message, code=-32000):
    error = {"code": code, "message": message}
    return lambda request: {"jsonrpc": "2.0", "id": request["id"], "error": error}


class Factory:
    """A training node, as far as rewards go."""

    def __init__(self, folder, number, size, config=None):
        self.folder, self.size = folder, size
        self.claimant = Claimant(folder, config or {})
        self.participant = Participant(number, number.to_bytes(32), self.claimant.account())
        self.address = to_checksum_address(self.participant.account)

    def contribute(self, offer, run_id, server_round):
        claim = self.claimant.claim(offer, run_id, server_round, self.size)
        return Contribution(self.participant, self.size, claim)


def play_round(rewards, factories, run_id=1, server_round=1, dropped=()):
    """Make the calls of one round, and hand out the receipts."""
    offer = rewards.selected(run_id, server_round, [f.participant for f in factories])
    cohort = [f.contribute(offer, run_id, server_round) for f in factories if f not in dropped]
    receipts = rewards.finished(run_id, server_round, cohort)
    for factory in factories:
        factory.claimant.keep_receipt(receipts.get(factory.participant.identity, b""))
    return receipts


def deploy_first_release(url, monkeypatch):
    """Deploy the first release's contracts, with a config such as it wrote."""

    def compiled(cls):
        return json.loads((SAMPLES / "contracts" / f"{cls.name}.json").read_text())

    with monkeypatch.context() as patch:
        patch.setattr(Contract, "compiled", classmethod(compiled))
        path = connection.deploy([url], None, connection.default_config()).path
    config = json.loads(path.read_text())
    del config["first_block"]
    path.write_text(json.dumps(config))
    return connection.open_chain()


def events(chain, name):
    return [event for event in chain.rewards.history() if event["event"] == name]


def earned(factories, times=1):
    return {factory.address: factory.size * times for factory in factories}
