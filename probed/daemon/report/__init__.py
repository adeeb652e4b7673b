"""Telling people. Nothing here can stop or cause a restart."""
