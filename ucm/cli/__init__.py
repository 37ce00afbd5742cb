"""The `ucm` command. Each subcommand is `command` in the module of its name."""
