"""The limits of this process."""

import resource

FILES_WANTED = 16_384  # a socket for each of 1,000 targets, and two for each client


def raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = FILES_WANTED if hard == resource.RLIM_INFINITY else min(hard, FILES_WANTED)
    # The shipped unit sets the limit itself, and forbids the call that would.
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
