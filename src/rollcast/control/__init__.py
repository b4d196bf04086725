"""Policies, and the searches that improve them."""
