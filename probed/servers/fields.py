from probed.reply.fields import mapping as mapping  # FORWARD
from probed.reply.fields import string as string  # FORWARD
