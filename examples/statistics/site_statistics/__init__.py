"""Statistics over several sites, of which the server sees only the sums."""
