"""One module for each command. Each imports what it needs late, so that --help is instant."""
