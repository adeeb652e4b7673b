"""Units over D-Bus, the notify socket, the journal, and the unit behind a port.

Import the submodules: this one loads nothing, so that no command pays for D-Bus unless it uses it.
"""
