"""opreg inside other projects' inference code."""
