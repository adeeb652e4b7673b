from probed.detect.recheck import recheck_reason  # FORWARD

doubt = recheck_reason  # FORWARD
