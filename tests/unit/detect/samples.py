"""Replies that repeat for a good reason."""

import base64
import json

PROSE = "The server loads its weights once, and then answers each request in turn. "
CODE = "def reset(grid):\n" + "    grid.append([0, 0, 0, 0])\n" * 6 + "    return grid\n"
RECORDS = [{"id": n, "state": "not yet run", "tags": [], "owner": None} for n in range(30)]
LEGITIMATE = {
    "table": "| Step | A | B |\n|---|---|---|\n" + "| n/a | yes | yes |\n" * 8,
    "empty table": "| Day | Notes |\n|---|---|\n" + "|     |       |\n" * 12,
    "wide border": "Results\n\n" + "+--------" * 12 + "+",
    "rule": PROSE + "\n" + "-" * 80,
    "rule before the end": PROSE + "\n" + "=" * 72 + "\nThat is all there is to say about it.",
    "banner": "# Settings " + "-" * 60,
    "box": "┌" + "─" * 70 + "┐\n│ Hello" + " " * 64 + "│\n└" + "─" * 70 + "┘",
    "dot leaders": "".join(f"Chapter {n}{'.' * 110}{n * 9}\n" for n in range(1, 9)),
    "spaced leaders": "".join(f"Chapter {n} {'. ' * 40}{n * 9}\n" for n in range(1, 9)),
    "form": "Sign here: " + "_" * 40,
    "columns": "name" + " " * 70 + "Somebody with a rather long name, in its own column",
    "fenced code": f"Like so:\n\n```python\n{CODE}" + "step()\n" * 20 + "done()\n```",
    "bare code": CODE,
    "closing braces": "if (a) {\nif (b) {\nif (c) {\nif (d) {\ngo();\n}\n}\n}\n}",
    "json": json.dumps(RECORDS),
    "indented json": json.dumps(RECORDS, indent=2),
    "zeros": json.dumps({"weights": [0] * 200}),
    "matrix": "The matrix is:\n" + "0 0 0 0 0 0\n" * 6,
    "csv": "a,b,c\n" + "none,none,0\n" * 9,
    "base64": "Here: " + base64.b64encode(bytes(range(200, 251)) + bytes(90)).decode(),
    "numbers": "A third is 0." + "3" * 30,
    "chinese": "服务器只加载一次权重，然后用Python依次回答每个请求。谢谢，再见！",
    "thai": "เซิร์ฟเวอร์โหลดโมเดลครั้งเดียวแล้วตอบคำขอทีละรายการ",
    "about tokens": PROSE + "It pads with <pad>, marks gaps with <unk> and hides words as <mask>.",
    "emphasis": "No, no, no, no, no! It is very, very, very simple.",
}
