"""A JSONL file to uint32 ids, with a BOS and an EOS, on the library of the vocabulary's maker."""

import sys
from array import array
from pathlib import Path

import orjson

family, vocabulary, corpus, output = sys.argv[1:]
if family == "llama3":
    from llama_models.llama3.tokenizer import Tokenizer

    tokenizer = Tokenizer(Path(vocabulary))
elif family == "tekken":
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tokenizer = Tekkenizer.from_file(vocabulary)
else:
    from mistral_common.tokens.tokenizers.sentencepiece import SentencePieceTokenizer

    tokenizer = SentencePieceTokenizer(vocabulary)

with open(corpus, "rb") as records, open(output, "wb") as ids:
    for record in records:
        ids.write(array("I", tokenizer.encode(orjson.loads(record)["text"], bos=True, eos=True)))
