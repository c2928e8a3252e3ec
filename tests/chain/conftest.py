import pytest

from flower_ppfl.chain import background, connection, relay, rpc, sender
from flower_ppfl.cli import main
from tests import shortcuts
from tests.chain.tools import Factory, Proxy, deploy_first_release, run_anvil


@pytest.fixture(autouse=True)
def _quick_and_unconfigured(request, monkeypatch):
    shortcuts.take(request, shortcuts.QUICK_FILES)
    for module in (background, relay, sender):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(sender, "_RESEND_SECONDS", 0)
    monkeypatch.setattr(rpc, "_BACK_OFF_SECONDS", [0.001] * 7)
    for name in ("CHAIN", "PRIVATE_KEY", "KEYSTORE_PASSWORD"):
        monkeypatch.delenv(f"FLOWER_PPFL_{name}", raising=False)


@pytest.fixture(scope="session")
def _anvil_process():
    with run_anvil() as anvil:
        yield anvil


@pytest.fixture
def anvil(_anvil_process):
    yield _anvil_process
    _anvil_process("anvil_dropAllTransactions")
    _anvil_process("evm_setAutomine", True)


@pytest.fixture
def proxy(anvil):
    with Proxy(anvil) as proxy:
        yield proxy


@pytest.fixture
def operator(anvil, monkeypatch):
    account = anvil.funded_account()
    monkeypatch.setenv("FLOWER_PPFL_PRIVATE_KEY", account.secret().hex())
    return account


@pytest.fixture
def deployed(proxy, operator):
    """The contracts on Anvil, behind the proxy, as the default chain."""
    return connection.deploy([proxy.url], None, connection.default_config())


@pytest.fixture(params=["first release", "current"])
def any_release(request, proxy, operator, monkeypatch):
    if request.param == "current":
        return request.getfixturevalue("deployed")
    return deploy_first_release(proxy.url, monkeypatch)


@pytest.fixture(params=["embedded", "anvil"])
def chain(request):
    if request.param == "anvil":
        return request.getfixturevalue("deployed")
    return connection.open_chain()


@pytest.fixture
def factories(tmp_path):
    return [Factory(tmp_path / f"factory-{n}", n, size) for n, size in enumerate([10, 200, 3000])]


@pytest.fixture
def cli(capsys):
    """Run the command, check its exit status and return all that it printed."""

    def run(*arguments, status=0):
        found = main([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run
