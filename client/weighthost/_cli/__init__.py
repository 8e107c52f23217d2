"""The `weightctl` command."""
