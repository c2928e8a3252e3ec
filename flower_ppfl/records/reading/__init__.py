"""Reading sensor files: from bytes to rows of cells, and from those to `Readings`."""
