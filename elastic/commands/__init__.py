"""One thin module a command. Each imports its library only when it runs, to keep --help quick."""
