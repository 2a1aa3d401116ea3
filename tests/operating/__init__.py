"""The commands and the operator's calls, backups, and a deployed server."""
