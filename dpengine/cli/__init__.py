"""The `dpengine` command: its arguments, and what each subcommand does and prints."""
