"""What every other package may use: errors, types and small tools."""
