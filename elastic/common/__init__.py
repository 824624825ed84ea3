"""What any package may use: errors, diagnostics, files, tables, sweeps and the sandbox."""
