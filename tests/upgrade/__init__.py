"""Upgrades from release 26de4f1: a rolling deploy under load, and the maker of the store that `make test` opens."""
