"""The tests of `muster.integrations`. It is a package so that its `conftest` does not hide the one above it."""
