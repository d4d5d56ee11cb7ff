"""`GuardCLI` and the `lightning-guard` command."""
