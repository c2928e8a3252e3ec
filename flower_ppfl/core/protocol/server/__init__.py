"""What the server does: enrol nodes, add their uploads and keep the last good model."""
