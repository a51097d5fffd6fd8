"""`hfgpt2 doctor`: check the installation, and say how to mend it."""

import json
from collections import Counter
from dataclasses import asdict

from hfgpt2.diagnosis.examination import examine
from hfgpt2.errors import RunError
from hfgpt2.parallel.launcher import place
from hfgpt2.settings.commands import usages
from hfgpt2.settings.commands.doctor import DoctorSettings
from hfgpt2.settings.sources.flags import build_section

_JSON_VERSION = 1


def main(argv: list[str]) -> None:
    settings = build_section(DoctorSettings, usages.doctor().read(argv))
    if place().rank > 0:
        return  # Under a launcher, one process does it all.
    findings = []
    for finding in examine(settings, _train):
        findings.append(finding)
        if not settings.json:
            print(finding, flush=True)

    counts = Counter(finding.status for finding in findings)
    if settings.json:
        report = {"version": _JSON_VERSION, "ok": not counts["failure"]}
        print(json.dumps(report | {"findings": [asdict(f) for f in findings]}, indent=2))
    elif not counts["failure"]:
        print("\nTraining works here" + (", but see the warnings." if counts["warning"] else "."))
    if failed := dict.fromkeys(f.check for f in findings if f.status == "failure"):
        raise RunError(f"these checks failed: {', '.join(failed)}.")


def _train(flags: list[str]) -> None:
    from hfgpt2.commands import train  # only ever in the child process

    train.main(flags)
