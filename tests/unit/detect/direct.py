"""The published rules, read as directly as possible: the reference for the fast ones."""


def direct_repeat_token(
    text, base_max_repeats=4, window_size=500, cut_from_end=0, scaling_factor=3.0
):
    if cut_from_end > 0:
        text = text[:-cut_from_end]
    for length in range(1, window_size // 2 + 1):
        unit = text[-length:]
        allowed = int(base_max_repeats * (1 + scaling_factor / length))
        copies, start = 0, len(text) - length
        while start >= 0 and text[start : start + length] == unit:
            copies += 1
            start -= length
        if copies and copies > allowed:
            return True
    return False


def direct_ratio(text, n=3):
    words = text.split()
    if len(words) < 2 * n:
        return 0
    grams = [tuple(words[i : i + n]) for i in range(len(words) - n + 1)]
    return 1 - len(set(grams)) / len(grams)


def direct_line_run(text):
    longest, run, previous = 1, 0, None
    for line in text.splitlines():
        if line.strip():
            run = run + 1 if line.strip() == previous else 1
            longest, previous = max(longest, run), line.strip()
    return longest
