"""`python -m losscheck.reference.engine {target} --draft {draft} --port {port}`"""

import argparse
import threading

from losscheck.reference.engine.serving import serve

parser = argparse.ArgumentParser(description="Serve a probe's target on loopback.")
parser.add_argument("target")
parser.add_argument("--draft")
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
with serve(**vars(parser.parse_args())):
    threading.Event().wait()
