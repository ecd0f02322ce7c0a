"""How commands get their data from the server or its files."""
