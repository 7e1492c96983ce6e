"""The folder that a drill puts on PYTHONPATH. Any further module here would hide one of the script's."""
