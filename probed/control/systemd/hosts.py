from probed.host.programs import why_not_restartable as why_not_restartable  # FORWARD
