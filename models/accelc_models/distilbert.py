"""DistilBERT, fine-tuned to tell positive sentences from negative ones."""

import torch
from transformers import DistilBertConfig, DistilBertForSequenceClassification

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TOKENS = 128


def distilbert(pretrained: bool = True) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    if pretrained:
        model = DistilBertForSequenceClassification.from_pretrained(NAME)
    else:
        model = DistilBertForSequenceClassification(DistilBertConfig())
    tokens = torch.randint(1000, model.config.vocab_size, (1, TOKENS))
    return model.eval(), {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
