import pytest

from probed.text import duration, keep_secret, quote, scrub


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0, "0s"), (0.45, "450ms"), (0.9999, "1s"), (2.54, "2.5s"), (59.7, "1m"), (90, "1m 30s")],
)
def test_durations_read_as_the_config_spells_them(seconds, words):
    assert duration(seconds) == words


def test_quoted_text_is_one_harmless_bounded_line():
    assert quote("a\n\x1b[2J\ud800\u202e") == r'"a\n\x1b[2J\ud800\u202e"'
    assert quote("x" * 1000, 5) == '"xxxx…"'


def test_a_secret_is_removed_before_the_text_is_cut():
    keep_secret("sk-0123456789")
    assert "sk-" not in quote("key sk-0123456789", 10)


@pytest.mark.parametrize(
    "line",
    [
        "llama-server --api-key hunter2 -m x",
        "HF_TOKEN=hunter2",
        '{"api_key": "hunter2"}',
        "Authorization: Bearer hunter2",
        "http://user:hunter2@host/",
        "GET /message?token=hunter2&x=1",
    ],
)
def test_other_programs_credentials_are_scrubbed(line):
    assert "hunter2" not in scrub(line)
    assert "[redacted]" in scrub(line)


HF = "hf_" + "aBcD" * 8


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("HUGGING_FACE_HUB_TOKEN=one vllm serve", "HUGGING_FACE_HUB_TOKEN=# vllm serve"),
        ("A_KEY=12345 B_SECRET=a,b DBPASSWORD=c&d x", "A_KEY=# B_SECRET=# DBPASSWORD=# x"),
        ("docker run -e X_TOKEN=one --env=Y_KEY=two m", "docker run -e X_TOKEN=# --env=Y_KEY=# m"),
        ("""X_TOKEN="one two" Y_KEY='a "b' c""", """X_TOKEN="#" Y_KEY='#' c"""),
        ('Environment="X_PASSWORD=one two" A=b', 'Environment="X_PASSWORD=#" A=b'),
        ("X_PASSWORD=o'n)e;x\\ y z", "X_PASSWORD=# z"),
        ("X_TOKEN='o'\"'\"'n'e x", "X_TOKEN='#' x"),
        ('Authorization: Digest username="a", response="one"', "Authorization: #"),
        ("X_TOKEN= llama-server", "X_TOKEN= llama-server"),
        ("llama-server -hft one -m x", "llama-server -hft # -m x"),
        ("--hf-token=one --token  two m", "--hf-token=# --token  # m"),
        ("--api-key one,two --port 80", "--api-key # --port 80"),
        ("--api-key one, two --port 80", "--api-key # --port 80"),
        ("--api-key one two 'th ree' -tp 2", "--api-key # -tp 2"),
        ("--api-key one two; /bin/next\nline", "--api-key #; /bin/next\nline"),
        ('--api-key "one two" --port 80', '--api-key "#" --port 80'),
        ("{'api_key': ['one', 't]wo'], 'port': 80}", "{'api_key': #, 'port': 80}"),
        ("Namespace(api_key=['one', 'two'], n=1)", "Namespace(api_key=#, n=1)"),
        ("{'api_key': ['one', 'cut of", "{'api_key': #"),
        ('{"apiKey":"o\\"ne","model":"m"}', '{"apiKey":"#","model":"m"}'),
        ('{\\"hf_token\\": \\"one\\", \\"n\\": 1}', '{\\"hf_token\\": #, \\"n\\": 1}'),
        ("['--api-key', 'one', 'two', '--port', '80']", "['--api-key', '#', '--port', '80']"),
        ('["-hft","one","model"]', '["-hft","#","model"]'),
        (f"login as {HF} or sk-proj-one_23456.", "login as # or #."),
        ("Authorization: Basic b25l x", "Authorization: Basic # x"),
        ("curl -H 'x-api-key: one' host", "curl -H 'x-api-key: #' host"),
        ("(b'x-api-key', b'one')", "(b'x-api-key', #)"),
        ("{'Authorization': 'Bearer one'}", "{'Authorization': '#'}"),
        ("GET /?api_key=one&x=1", "GET /?api_key=#&x=1"),
        ("bad key: 0123456789abcdef0123", "bad key: #"),
        ("\x1b[32mGOTIFY_TOKEN=one", "GOTIFY_TOKEN=#"),
        ("\x1b[36mapi_key\x1b[0m=\x1b[35mone\x1b[0m", "api_key=#"),
        ("os.environ['HF_TOKEN'] = 'one'", "os.environ['HF_TOKEN'] = '#'"),
        ("HF_TOKEN_2=one API_KEY1=two", "HF_TOKEN_2=# API_KEY1=#"),
        ("'HF_TOKEN=o'\"'\"'ne' x", "'HF_TOKEN=#' x"),
        ("sh -c 'HF_TOKEN=one vllm serve'", "sh -c 'HF_TOKEN=# vllm serve'"),
    ],
)
def test_the_whole_secret_goes_and_the_rest_stays(line, left):
    left = left.replace("#", "[redacted]")
    assert scrub(line) == left
    assert scrub(left) == left  # an incident is scrubbed again when it is served


@pytest.mark.parametrize(
    "line",
    [
        "max_tokens=5 n_tokens = 12, eos_token = 2 MAX_TOKENS=5 token=17",
        "print_info: BOS token        = 1 '<s>'",
        "{'eos_token': '</s>', 'pad_token': '[PAD]', 'api_key': None, 'token': 5}",
        "--api-key-file /path/key --ssl-key /etc/tls/a.pem --max-tokens 5 --tokenizer m",
        "12.5 ms per token, first_token=0.2s",
        "Unexpected token: end; unknown key: timeout; the secret of a monkey=business",
        "hf_hub_download hf_overrides={} hf_transfer task-12345678 sk-learn",
        "the API key is missing, and the password too",
    ],
)
def test_ordinary_words_and_figures_stay(line):
    assert scrub(line) == line


@pytest.mark.parametrize(
    "piece",
    ["a", "key", "token=<", "key: ", " ", "\\", "--api-key ", "api_key=[", "'", "hf_", "://", ")"],
)
def test_no_line_makes_scrubbing_quadratic(piece):
    """At this length, quadratic work would take hours."""
    for start in ("", "token", "X_KEY=a"):
        assert scrub(f"{start}{piece * (200_000 // len(piece))}\nend").endswith("\nend")
