"""Ready selection files, which `registry.configure` finds by name."""
