"""Other tools' formats, one module for each, behind the interface in `interface.py`."""
