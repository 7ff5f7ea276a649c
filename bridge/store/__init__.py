"""The store: its schema, and all the SQL of the project."""
