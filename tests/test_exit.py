"""Python exits cleanly while a daemon thread, such as a server's, is inside either C++ extension."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, threading, time, gpt2rt

class SlowToFree:  # keeps the interpreter finalizing until the call has returned
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

def work():
    while True:
        {call}
        started.set()

sys.modules["slow"] = SlowToFree()
sys.setswitchinterval(1000)  # so the main thread runs only while a call has released the GIL
subject, started = gpt2rt.{subject}, threading.Event()
threading.Thread(target=work, daemon=True).start()
started.wait()
"""


@pytest.mark.parametrize(
    ("subject", "call"),
    [
        ("Tokenizer.from_pretrained(sys.argv[1])", "subject.encode('a cat ' * 20_000)"),
        ("Engine.from_pretrained(sys.argv[1], device='cpu')", "subject.generate('a', max_new_tokens=100)"),
    ],
    ids=["tokenizer", "decoder"],
)
def test_exit_during_a_call(tiny_folder, subject, call):
    subprocess.run([sys.executable, "-c", SCRIPT.format(subject=subject, call=call), tiny_folder], check=True)
