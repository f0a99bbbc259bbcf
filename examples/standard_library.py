"""Write Python's standard library as JSON Lines, a module to a record: real text that every machine has."""

import json
import sys
import sysconfig
from pathlib import Path


def main(output: Path) -> None:
    root = Path(sysconfig.get_path("stdlib"))
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", encoding="utf-8") as file:
        for path in sorted(root.rglob("*.py")):
            module = path.relative_to(root)
            if not {"site-packages", "dist-packages"} & set(module.parts):
                text = path.read_text(encoding="utf-8", errors="replace")
                print(json.dumps({"path": str(module), "text": text}), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
