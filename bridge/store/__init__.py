"""The store: its schema, and all the SQL of the project. Only postgres.py and sqlite.py know a database."""
