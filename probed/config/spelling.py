from probed.config.values import base_url as base_url  # FORWARD
from probed.config.values import normalize_url as normalize_url  # FORWARD
from probed.config.values import overlap as overlap  # FORWARD
from probed.config.values import parse_address as parse_address  # FORWARD
from probed.config.values import parse_duration as parse_duration  # FORWARD
from probed.config.values import split_url as split_url  # FORWARD
from probed.config.values import url_address as url_address  # FORWARD
