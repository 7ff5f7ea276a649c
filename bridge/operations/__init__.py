"""What users can ask for, written once for the command line, the web and the Python API."""
