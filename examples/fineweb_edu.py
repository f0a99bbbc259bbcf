"""FineWeb-Edu's recipe, from raw text to a mix. A slow model labels a sample, and a learned one scores the rest.

    python examples/fineweb_edu.py corpus/ data/

It needs the `score` and `transformers` extras. Nothing is deleted, so another --threshold costs no new scoring.
"""

import argparse
from pathlib import Path

import tokenmill as tm

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("corpus", help="any input that `tokenmill build` reads")
parser.add_argument("out", type=Path)
parser.add_argument("--tokenizer", default="gpt2")
parser.add_argument("--model", default="HuggingFaceFW/fineweb-edu-classifier", help="or MODEL#LABEL")
parser.add_argument("--sample", default="0.01", help="the share of clean documents that the model labels")
parser.add_argument("--threshold", type=float, default=2.5, help="FineWeb-Edu keeps what rounds to 3 or more")
args = parser.parse_args()
web, learned = args.out / "web", args.out / "edu.npz"

built = tm.build(args.corpus, web, tokenizer=args.tokenizer)

# FineWeb keeps English pages that pass the rules, and one page of each set of near-duplicates.
tm.score(web, ["language", "rules"])
passing = 'language == "en" and language_score >= 0.65 and gopher and fineweb'
tm.dedup(web, where=passing)
clean = f"{passing} and not duplicate"

tm.score(web, {"label": f"hf:{args.model}"}, where=clean, sample=args.sample)
figures = tm.learn(web, column="label", output=learned)
print(f"The rank correlation with the slow model is {figures['rank_correlation']:.2f} on held-out documents.")
if not figures["better_than_guessing"]:
    raise SystemExit("That is no better than guessing. Run this again with a larger --sample.")
tm.score(web, {"edu": learned}, where=clean)

chosen = tm.open(web).where(f"{clean} and edu >= {args.threshold}")
mix = tm.Mix(tm.Source(chosen, name="edu"), seq_len=1024)
mix.save(args.out / "edu.toml")
print(f"Kept {len(chosen):,} of {len(built):,} documents. See `tokenmill mix {args.out / 'edu.toml'}`.")
