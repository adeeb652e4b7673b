"""Cut a message where it stops being in the words that servers use for their errors and life.

An error may quote a request at any place and in any form, so no list of such forms can be whole.
A word that is missing here only shortens a line. Leave out those that a user's text may follow,
such as "prompt", "input", "content" and "piece".
"""

import re

CUT = "…"

_VOCABULARY = """
a abort aborted above accepting access address after again agent all alloc allocate allocated
allocating allocation allocator allreduce already an and api application are argument arguments
assert assertion at attempt attempting available backend bad batch be because become been before
begin bind block blocks broadcast broken buffer build bus busy but by bytes cache call called
calling can can't canceled cancelled cannot capability capable capacity caught cause check child
cleaning closed code collective command communicator complete compute connect connection container
contains context core corrupted could couldn't cpp cpu crashed create ctx current daemon dead decode
decoding default denied dereference desired detected device devices did didn't died dimension
directory docker does down driver due dump dumped during ecc either element empty encountered end
engine enough eof err errno error errors exceeded exceeds exception executable execute execution
executor exist exit exited exiting expected failed failure fatal fault file find finished fired for
found fraction free from function gb gguf gi gib go got gpu gpus grammar graph handle handling
hardware has have hip hit host hostname http https id illegal image in including increase index inf
inference init initialization initialize instance instruction insufficient internal interrupt
invalid is issue job kb kernel kib kill killed kv large last launch layer layers length less library
limit limitations line listen listening llama llm load loaded loading lost magic malloc mat match
max maximum may mb mem memory mib min minimum misaligned missing mmap model module more most ms mul
must name nan needed new nil no node non not now num nvidia object occurred of offload offloaded
ollama on only op open operation or out output overflow page panic parse parsing password peer
permission permitted pid pipe please pointer port present probability proc process quit ran range
rank read ready reason received recent recover redacted refused required requires reserved reset
resource response restart ret retry retrying rocm roll root rpc run runner running runtime scheduler
second seconds see segmentation sent seq server service shape shared shutdown shutting side signal
size slot slots smaller socket space stack start started starting startup state static status stop
stopped stopping such sudo support supported swap symbol system take task tcp tensor tensors
terminate terminated terminating than the this thread throwing time timed timeout to tokens too took
tool total trace traceback tried triggered triton try type unable unavailable uncorrectable
unexpected unexpectedly unhandled unit unknown unspecified unsupported up usage use used user using
utilization uvicorn version violation vllm vram vulkan waiting warning was watchdog weight weights
what when which while with within work worker write
"""
_WORDS = frozenset(_VOCABULARY.split())
# Names from the servers' source, which are too many to list.
_CODE = (
    r"[\w./+-]{1,200}\.(?:c|cc|cpp|cu|cuh|h|go):\d+|GGML_ASSERT\(.{1,200}\) failed"
    r"|(?:srv|slot) +\w{1,20}(?:\(\))?:|main:|operator\(\):|'?std::\w+'?|vk::[\w:]+|SIG[A-Z]{3,4}\b"
    r"|(?:ggml|gguf|llama|common|load|alloc|CUDA|CUBLAS|CUDNN|NCCL)_\w+"
    r"|(?i:cuda|cublas|nccl|nvml|rocm)\b|(?:cuda|cublas|hip|nccl)[A-Z]\w+|CUDA(?=\d)"
    r"|(?:[a-z_][a-z_\d]*\.){0,6}[A-Z]\w{1,40}(?:Error|Exception)(?=:|$)|PyTorch|WorkNCCL|[KMG]i?B\b"
)
# Not one that is long or in groups, as the numbers of cards and telephones are.
_NUMBER = r"\d{1,12}(?![ -]?\d)"
_PIECE = (
    rf"{_CODE}|(?P<word>[A-Za-z]+(?:'t)?)|0x[\da-f]+|{_NUMBER}|[\s.,:;()=/|%+*_!\]-]|\[(?=[A-Za-z])"
    r"""|(?P<quoted>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")(?!\w)"""
)


def known_part(message: str) -> str:
    """`message` up to its first unknown word, without what it quotes. "" if no word is left."""
    kept, at, pieces = "", 0, re.compile(_PIECE)
    while (piece := pieces.match(message, at)) and is_known(piece["word"] or ""):
        kept += f"'{CUT}'" if piece["quoted"] else piece[0]
        at = piece.end()
    if at < len(message):
        kept = f"{kept.rpartition(' ')[0].rstrip()} {CUT}"
    return kept if re.match(r"[\s\[./]*[A-Za-z]", kept) else ""


def is_known(name: str) -> bool:
    """Whether it is made of known words, as OutOfMemory and free_swap are."""
    words = re.findall(r"[A-Z]?[a-z']+|[A-Z]+(?![a-z])", name)
    return name.lower() in _WORDS or all(word.lower() in _WORDS for word in words)
