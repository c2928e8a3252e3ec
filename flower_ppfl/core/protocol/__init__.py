"""The protocol between server, nodes and blinders, with no I/O and no Flower."""
