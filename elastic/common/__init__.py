"""What every other package may use: the bottom layer of the imports."""
