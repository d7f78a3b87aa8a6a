"""A tiny Llama with a tokenizer, as a folder that ``from_pretrained`` takes."""

from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

from tests.support import models

SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
WORDS = [f"w{number}" for number in range(len(SPECIAL), models.VOCABULARY)]


def save_model(folder):
    models.model().save_pretrained(folder)
    numbers = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}
    words = Tokenizer(WordLevel(numbers, unk_token=SPECIAL["unk_token"]))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL).save_pretrained(folder)
