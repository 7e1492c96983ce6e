"""After any fault, a restore gives the last acknowledged checkpoint or a newer whole one, and the next save works.

`make test` and `make test-slow` run these in a quick form, and `make torture` in a long one.
"""
