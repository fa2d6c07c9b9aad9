"""Checks the speculative decoding of one release of transformers, in a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from engines.serving import ENGINES

ROOT = Path(__file__).parents[1]
RELEASES = ("4.44.2", "4.50.3", "4.57.6")
SCENARIOS = ("plain", "temperature", "top_k", "top_p", "repetition_penalty", "eos")


def environment_of(release):
    folder = ENGINES / f"transformers-{release}"
    if not (folder / ".installed").exists():
        raise FileNotFoundError(f"{folder} is not installed: run engines/transformers_releases.sh")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (folder, ROOT))),
        "TRANSFORMERS_VERBOSITY": "error",
    }


def results_on(release):
    """What `measure` gives under an installed older release."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "result.json"
        command = [sys.executable, "-m", "engines.transformers_scenarios", str(output)]
        subprocess.run(command, cwd=ROOT, env=environment_of(release), check=True)
        result = json.loads(output.read_text())
    assert result["release"] == release, f"{result['release']} was imported in place of {release}"
    return result


def measure():
    """The findings of each subject in each scenario, under the release in this process."""
    import transformers

    from losscheck.models.toy import toy_model
    from losscheck.subjects.transformers_generate import assisted, prompt_lookup

    check_scenario(prompt_lookup, "top_k")  # loads the libraries, outside the timings
    after_eos = prompt_lookup(toy_model(3), [0, 1, 2], 3, temperature=0, eos_token_ids=[2])
    stops = check_scenario(prompt_lookup, "stops")["stopping"]
    return {"release": transformers.__version__, "after_eos": after_eos, "stops": stops} | {
        subject.__name__: {name: check_scenario(subject, name) for name in SCENARIOS}
        for subject in (assisted, prompt_lookup)
    }


def check_scenario(subject, name):
    """The first finding of each check, and the CPU seconds that the whole scenario took."""
    import losscheck

    started = time.process_time()
    findings = losscheck.check_decoder(subject, only=f"all[{name}]").to_dict()["findings"]
    seconds = time.process_time() - started
    return {finding["check"]: finding for finding in reversed(findings)} | {"seconds": seconds}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(measure()))
