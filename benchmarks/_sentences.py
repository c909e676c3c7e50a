"""Short texts of mixed length, tokenized for MiniLM and padded as a careless service pads them."""

import re
from pathlib import Path

import numpy as np

PADDED_LENGTH = 128
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def padded_sentences(count=256, length=PADDED_LENGTH):
    """The sentences of the manual, as arrays of [count, length] by the names of MiniLM's inputs."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = " ".join(" ".join(page.read_text().split()) for page in pages)
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,']{20,200}\.", text)))
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding(length=length)
    rows = tokenizer.encode_batch(list(np.random.default_rng(0).permutation(sentences)[:count]))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(row, field) for row in rows], np.int64) for name, field in fields.items()}
