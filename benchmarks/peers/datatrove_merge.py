"""datatrove's DocumentTokenizerMerger, shuffling. FOLDER OUT"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.tokens import DocumentTokenizerMerger

folder, out = sys.argv[1:]
merger = DocumentTokenizerMerger(folder, f"{out}/tokens", "merged", shuffle=True, seed=0, progress=False)
LocalPipelineExecutor([merger], tasks=1, logging_dir=f"{out}/logs").run()
