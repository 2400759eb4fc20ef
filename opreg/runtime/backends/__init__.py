"""What is declared and registered, and which implementation serves a call."""
