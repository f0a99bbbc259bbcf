"""Fit a fast scorer to a column of numbers, labels or truth values, from the documents that have one.

example:
  tokenmill learn data/web --column edu -o edu.npz
  tokenmill score data/web --with quality=edu.npz
"""

import shlex

from tokenmill.cli.arguments import Parser, add_json
from tokenmill.cli.display import show, show_json, show_pairs
from tokenmill.values import plural


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s DATASET --column COLUMN -o FILE.npz [options]"
    parser.add_argument("dataset", metavar="DATASET", help="a dataset that has the column")
    parser.add_argument("--column", required=True, help="the column to learn")
    parser.add_argument("-o", "--output", required=True, metavar="FILE.npz", help="where to write the model")
    parser.add_argument("--where", metavar="COND", help="learn only from the documents that pass this")
    add_json(parser)


def run(dataset: str, column: str, output: str, where: str | None, json: bool) -> None:
    from tokenmill.curate.learn import learn

    report = learn(dataset, column=column, output=output, where=where)
    if json:
        return show_json(report)
    documents = plural(report["documents"], "document")
    if report["documents"] < report["labelled"]:
        documents += f", a sample of the {report['labelled']:,} that have a value"
    pairs = [
        ("learned from", documents),
        ("measured on", f"{report['held_out']:,} of them, held out of a first fit"),
    ]
    if report["labels"]:
        pairs.append(("labels", ", ".join(report["labels"])))
        guessing = f"always giving the commonest label gets {report['guessing']:.1%}"
        pairs.append(("accuracy", f"{report['accuracy']:.1%}; {guessing}"))
    else:
        pairs.append(("rank correlation", f"{report['rank_correlation']:.3f}"))
        pairs.append(("mean error", f"{report['mean_error']:.3g}"))
    show(report["output"])
    show_pairs(pairs)
    if not report["better_than_guessing"]:
        return show(
            "\nThis model is no better than guessing, beyond what luck could give. "
            "Label more documents, or check that the column follows from the text."
        )
    show("\nTo use it: " + shlex.join(["tokenmill", "score", dataset, "--with", f"learned={output}"]))
