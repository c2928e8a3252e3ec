"""Keep Flower and Ray from contacting other hosts."""

from pathlib import Path

from flower_ppfl.core import storage


def offline_environment(scratch: Path) -> dict[str, str]:
    """Return the variables to set before Flower or Ray is imported or started.

    ``scratch`` becomes ``HOME``: Ray asks the cloud metadata addresses where it runs, even with
    usage statistics off, unless it finds a cluster config there.
    """
    (storage.private_folder(scratch) / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(scratch),
        "FLWR_HOME": str(scratch / ".flwr"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
