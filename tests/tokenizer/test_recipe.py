"""The manual's recipe for a new kind of tokenizer works as written."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from sample_data import write_jsonl

import tokenmill

MANUAL = Path(__file__).parents[2] / "docs/tokenizers.md"
TEXTS = ["naïve 你好 😀", "a marker <eos> stays text"]
READ_BACK = """
import json, tokenmill
dataset = tokenmill.open("out")
print(json.dumps([[ids.tolist(), dataset.tokenizer.decode(ids)] for ids in dataset]))
"""


def test_one_module_and_one_line_add_a_kind(tmp_path):
    recipe = MANUAL.read_text().partition("## Adding a kind\n")[2].partition("\n## ")[0]
    module, line = re.findall(r"^```python\n(.*?)^```", recipe, re.M | re.S)
    module_file, table_file = (tmp_path / path for path in re.findall(r"`(src/\S+\.py)`", recipe))
    (name,) = re.findall(r"`--tokenizer (\w+)`", recipe)
    shutil.copytree(Path(tokenmill.__file__).parent, tmp_path / "src/tokenmill")
    module_file.write_text(module)
    table_file.write_text(table_file.read_text().replace("KINDS = {\n", f"KINDS = {{\n    {line}"))
    write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in TEXTS])

    def python(*words):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "src"), "HF_HUB_OFFLINE": "1"}
        done = subprocess.run([sys.executable, *words], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python("-m", "tokenmill", "build", "in.jsonl", "-o", "out", "--tokenizer", name)
    expected = [[[*map(ord, text), 0x110000], f"{text}<eos>"] for text in TEXTS]
    assert sorted(json.loads(python("-c", READ_BACK))) == sorted(expected)
