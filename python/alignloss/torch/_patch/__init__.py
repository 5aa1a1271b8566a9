"""`install()`, which puts our losses behind the names of others."""
