"""Results as people read them: sentences, tables for the terminal, and HTML pages."""
