"""Train a tiny model on a mix file, on the CPU, and let it write a story: python examples/train.py mix.toml

It needs only PyTorch. pretrain.py adds several ranks, validation and resuming.
"""

import sys

import torch
from torch import nn

import tokenmill as tm


class TinyModel(nn.Module):
    def __init__(self, vocab_size: int, width: int = 96) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.remember = nn.GRU(width, width, batch_first=True)
        self.predict = nn.Linear(width, vocab_size)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.predict(self.remember(self.embed(ids))[0])


torch.manual_seed(0)
torch.set_num_threads(1)  # The model is too small to gain from more.

mix = tm.Mix.load(sys.argv[1])
tokenizer = tm.open(mix.sources[0].path).tokenizer
model = TinyModel(tokenizer.max_id + 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

loader = tm.Loader(mix, device="cpu")  # The mix file's global_batch gives the batch size.
steps = len(loader)
for step, batch in enumerate(loader):
    logits = model(batch["input_ids"])
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0 or step == steps - 1:
        print(f"step {step:3}  loss {loss.item():.2f}")

torch.save({"model": model.state_dict(), "loader": loader.state_dict()}, "model.pt")
print(f"Saved model.pt after {steps} steps. The model writes:")

ids = [tokenizer.eos_id]  # What follows the end of a document is the start of another.
with torch.no_grad():
    for _ in range(100):
        chances = (model(torch.tensor([ids[-16:]]))[0, -1] / 0.5).softmax(0)
        ids.append(int(chances.multinomial(1)))
print(tokenizer.decode(ids[1:]))
