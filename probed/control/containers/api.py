from probed.control.errors import EngineError as EngineError  # FORWARD
