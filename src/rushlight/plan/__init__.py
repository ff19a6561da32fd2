"""The plan: all that an executor needs to run a program, as plain data."""
