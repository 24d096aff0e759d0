"""Derivatives of a traced function inside a kernel."""
