"""`ckptkit drill`. This file imports nothing, since the drilled script loads parts of the package."""
