"""What nodes and the server keep on disk."""
