"""The work between a layer's matrices."""
