"""The config's keys, where their values come from, and which of them are in force."""
