"""What a node does: as a key holder, as a trainer and as a blinder."""
