"""The manual's pages as a reader meets them: examples, links and headings, and a shell to type the examples into."""

import os
import re
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]


class Example(NamedTuple):
    language: str
    code: str
    line: int  # of its opening fence, from 1
    before: str  # the paragraph or comment straight above it

    @property
    def runs(self):
        return not re.search(r"<!-- not run: \S.* -->\s*$", self.before)


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.relative_to(ROOT).as_posix()

    @cached_property
    def text(self):
        return self.path.read_text(encoding="utf-8")

    @cached_property
    def _blocks(self):
        return MarkdownIt("commonmark").enable("table").parse(self.text)

    @property
    def _spans(self):
        return [span for block in self._blocks for span in block.children or ()]

    @property
    def examples(self):
        blocks = [block for block in self._blocks if block.content]
        return [
            Example(block.info, block.content, block.map[0] + 1, blocks[index - 1].content)
            for index, block in enumerate(blocks)
            if block.type == "fence"
        ]

    @property
    def code_spans(self):
        return [span.content for span in self._spans if span.type == "code_inline"]

    @property
    def links(self):
        html = "".join(token.content for token in self._blocks + self._spans if token.type.startswith("html"))
        written = [span.attrs[key] for span in self._spans for key in ("href", "src") if key in span.attrs]
        return written + re.findall(r'(?:href|src|srcset)="(.*?)"', html)

    @property
    def anchors(self):
        """As GitHub makes them from headings."""
        titles = [self._blocks[i + 1].children for i, block in enumerate(self._blocks) if block.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", "".join(s.content for s in title)).lower().replace(" ", "-") for title in titles}


PAGES = [Page(path) for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))]

# bash does the quoting, pipes and redirections. Each program that we stand in for is a function that leaves its
# arguments and input in a folder, sends that folder's name, and waits for a status.
_RELAY = """
set -eo pipefail
relay() {
    local call=$(mktemp -d -p "$CALLS")
    printf '%s\\0' "$@" >"$call/arguments"; cat >"$call/in"; mkfifo "$call/status"
    echo "$call" >&"$REQUESTS"
    local status=$(<"$call/status")
    cat "$call/out"; return "$status"
}
"""


def run_shell(script, programs):
    """Runs `script` in bash. `programs[name](arguments, stdin)` runs in this process and returns its output."""
    functions = "".join(f'{name}() {{ relay {name} "$@"; }}\n' for name in programs)
    reader, writer = os.pipe()
    with tempfile.TemporaryDirectory() as calls, os.fdopen(reader) as requests:
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        shell = subprocess.Popen(
            ["bash", "-c", _RELAY + functions + script],
            env=os.environ | {"CALLS": calls, "REQUESTS": str(writer), "PATH": path},
            stdin=subprocess.DEVNULL,
            pass_fds=[writer],
        )
        os.close(writer)
        failures = []
        for request in requests:
            call, output = Path(request.rstrip("\n")), ""
            name, *arguments = (call / "arguments").read_text(encoding="utf-8").split("\0")[:-1]
            try:
                with (call / "in").open(encoding="utf-8") as given:
                    output = programs[name](arguments, given)
            except Exception as error:  # raised once bash has ended, which would otherwise wait for ever
                failures.append(error)
            (call / "out").write_text(output or "", encoding="utf-8")
            (call / "status").write_text("1" if failures else "0")
        status = shell.wait()
    if failures:
        raise failures[0]
    assert status == 0, f"bash ended with status {status}"
