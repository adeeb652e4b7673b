"""Containers, through the Docker API's socket, which Podman serves too.

Import the submodules: this one loads nothing.
"""
