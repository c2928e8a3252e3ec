"""FABs as Flower would not make them."""

import io
import warnings
import zipfile

CONFIG = """
[project]
name = "toy"
version = "1.0"
dependencies = ["numpy"]
[tool.flwr.app]
publisher = "us"
components = { clientapp = "toy:app", serverapp = "toy:server" }
config = { noise = { epsilon = 1.0 } }
"""


def fab(*files, code="", config=CONFIG, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, warnings.catch_warnings(action="ignore"):
        for name, text in [("pyproject.toml", config), ("toy.py", code), *files]:
            archive.writestr(zipfile.ZipInfo(name), text, method)
    return buffer.getvalue()
