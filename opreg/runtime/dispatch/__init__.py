"""The path of an eager call, from its metadata to a kernel."""
