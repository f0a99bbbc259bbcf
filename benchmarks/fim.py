"""What fill in the middle adds to a build."""

from tokenizers import Tokenizer

from benchmarks.harness import Bench, compared, table


def cost(bench: Bench) -> None:
    library, tokenizer = Tokenizer.from_file(str(bench.gpt2)), bench.scratch / "with-markers.json"
    library.add_special_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    library.save(str(tokenizer))

    def row(name: str, share: float) -> tuple[object, ...]:
        plain = bench.build(bench.corpora / name, "--eos-token", "<|endoftext|>", tokenizer=tokenizer)
        commands = {"plain": plain, "fim": [*plain, "--fim", share]}
        return name, share, *compared(*bench.laps(commands).values())

    table(
        "Fill in the middle",
        ("Input", "--fim", "Plain, s", "With --fim, s", "Ratio"),
        (row("code.jsonl", share) for share in (0.5, 1)),
    )
