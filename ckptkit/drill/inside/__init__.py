"""The part of a drill that runs in each of the script's processes, before its first line.

It is loaded without the rest of ckptkit, so it imports only its own modules, relatively, and the standard library.
"""
