"""The version of this release, which each manifest records."""

VERSION = "0.1.0"
