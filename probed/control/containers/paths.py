from probed.control.engine import DOCKER as DOCKER  # FORWARD
from probed.control.engine import find_socket as find_socket  # FORWARD
from probed.control.engine import usual_sockets as usual_sockets  # FORWARD
