"""Parsers and writers for the bytes on disk. Each refuses bad input with `FormatError`."""
