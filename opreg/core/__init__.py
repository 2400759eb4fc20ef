"""What an operator is: its spec, a call's metadata, input checks and errors. Nothing here knows a backend."""
