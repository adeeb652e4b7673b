from probed.control.container_state import RunningContainer as RunningContainer  # FORWARD
from probed.control.container_state import runs_container_tool as runs_container_tool  # FORWARD
from probed.control.container_state import wrapped as wrapped  # FORWARD
