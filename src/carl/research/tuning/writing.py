"""The best config, as a file for `carl train --config`."""

from pathlib import Path

from carl.agent.hypotheses.writing import text_of, unused_name, write
from carl.research.tuning import CONFIGS
from carl.research.tuning.record import Record, Trial, Written
from carl.research.tuning.start import Start
from carl.runtime.operation import Use
from carl_core.hashing import hash_file
from carl_core.paths import real


def write_config(start: Start, best: Trial, outcome: str, record: Record) -> Path:
    """It replaces what this search wrote before, but never a file that has been edited."""
    root = start.anchor.root
    folder = real(root / CONFIGS)
    text = f"# Trial {best.number} of search {start.id}, by `carl research tune`.\n# {outcome}\n"
    text += text_of(start.config(best), folder, root)
    file = folder / f"{start.id}.yaml"
    ours = file.is_file() and Written(sha256=hash_file(file)) in record.all(Written)
    file = file if ours else unused_name(folder, start.id, text)
    start.runner.context.require(Use("write", file))
    write(file, text, force=ours)
    if (written := Written(sha256=hash_file(file))) not in record.all(Written):
        record.add(written)
    return file
