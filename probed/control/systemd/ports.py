from probed.control.port_owner import Listener as Listener  # FORWARD
from probed.control.port_owner import listeners as listeners  # FORWARD
from probed.control.port_owner import owner as owner  # FORWARD
from probed.host.processes import command_line as command_line  # FORWARD
from probed.host.scanner import port_command_lines
from probed.host.sockets import Flow as Flow  # FORWARD
from probed.host.sockets import flows as flows  # FORWARD

command_lines = port_command_lines  # FORWARD
