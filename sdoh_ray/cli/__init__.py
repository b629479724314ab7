"""The `sdoh` command: argument parsing and terminal output."""
