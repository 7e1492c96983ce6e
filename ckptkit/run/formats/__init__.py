"""Parsers and writers of ckptkit's own files. They know bytes, and no place."""
