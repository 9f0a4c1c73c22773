"""Calls that torch and JAX record, so as to differentiate, batch and compile them."""
