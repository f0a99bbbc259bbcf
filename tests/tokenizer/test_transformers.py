from support import write_jsonl
from transformers import AutoTokenizer

import tokenmill as tm

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_chats_follow_transformers_and_text_follows_the_file_where_the_two_differ(tmp_path):
    words, theirs = "Steps:\n\n1. Go", AutoTokenizer.from_pretrained(SMOLLM2)
    messages = [{"role": "user", "content": "How?"}, {"role": "assistant", "content": words}]
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, "text": words}])
    chats = tm.build(source, tmp_path / "chats", tokenizer=SMOLLM2, kind="chat")
    text = tm.build(source, tmp_path / "text", tokenizer=SMOLLM2, eos=False)
    assert chats[0].tolist() == theirs.apply_chat_template(messages, return_dict=False)
    assert text[0].tolist() == text.tokenizer.reference(True)(words) != theirs.encode(words)
    assert chats.contents.tokenizer.vocabulary == text.contents.tokenizer.vocabulary
