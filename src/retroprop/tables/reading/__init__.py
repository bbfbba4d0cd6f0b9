"""Reading a file as a table, and deciding what each of its columns holds."""
