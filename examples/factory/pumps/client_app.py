"""The ClientApp. It trains on the node's stored records, as its factory.toml says."""

from flower_ppfl.clients import EdgeClient

app = EdgeClient()
