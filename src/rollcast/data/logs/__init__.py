"""Logs from files and arrays, read into episodes. `docs/logs.md` gives the rules."""
