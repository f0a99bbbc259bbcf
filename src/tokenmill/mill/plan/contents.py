"""What a build's shards will have in common: their format, the width of an id, and the ids around a document."""

from msgspec import UNSET

from tokenmill.config.options import Arrangement, Recipe
from tokenmill.dataset.manifest import Contents, TokenizerInfo
from tokenmill.formats import find_format
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.fim_markers import resolve_markers
from tokenmill.tokenizer.framing import resolve_framing


def describe_contents(recipe: Recipe, arrangement: Arrangement, tokenizer: Tokenizer) -> Contents:
    format = find_format(arrangement.format or "megatron")
    if recipe.kind != "text":
        bos = eos = None  # the template writes them
    elif format.separator_first and recipe.bos is None and recipe.eos is None:
        # The one separator: the BOS of a tokenizer that has one, as Llama 3 does, or else its EOS.
        as_bos = recipe.bos_token is not None or (tokenizer.adds_bos and recipe.eos_token is None)
        before, after = resolve_framing(tokenizer, as_bos, not as_bos, recipe.bos_token, recipe.eos_token)
        bos, eos = before if as_bos else after, None
    else:
        bos, eos = resolve_framing(tokenizer, recipe.bos, recipe.eos, recipe.bos_token, recipe.eos_token)
    info = TokenizerInfo.of(tokenizer)
    format.check_tokenizer_name(info.name)
    dtype = format.dtype_for(tokenizer.max_id, arrangement.dtype)
    fim = resolve_markers(tokenizer, recipe.fim_tokens, (bos, eos)) if recipe.fim else UNSET
    return Contents(format.name, dtype, info, recipe.kind, bos, eos, recipe.kind != "text", fim)  # type: ignore[arg-type]
