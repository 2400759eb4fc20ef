"""A call's tensors: their metadata, their overlaps, and temporary copies."""
