"""From a call to a kernel. docs/architecture.md walks through these modules in order."""
