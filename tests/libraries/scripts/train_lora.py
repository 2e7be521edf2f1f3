"""A LoRA fine-tune of distilgpt2 with transformers and peft, in a Fabric loop."""

import lightning as L
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXTS = [
    "The river rose in the night, and by morning the road was under water.",
    "She opened the letter, read it twice and put it back on the table.",
    "A small boat left the harbour before the sun came up.",
]


def tokens(text):
    return AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids


def loss_of(model, ids):
    return model(input_ids=ids, labels=ids).loss


def train(loss_of=loss_of, **options):
    L.seed_everything(0)
    fabric = L.Fabric(accelerator="cpu", **options)
    config = LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.1, fan_in_fan_out=True)
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), config).train()
    optimizer = torch.optim.AdamW([weight for weight in tuned.parameters() if weight.requires_grad], lr=1e-3)
    model, optimizer = fabric.setup(tuned, optimizer)
    for ids in map(tokens, TEXTS):
        optimizer.zero_grad()
        fabric.backward(loss_of(model, ids))
        optimizer.step()
    model.save_pretrained("adapter")
    return tuned


def load():
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(NAME), "adapter")


@torch.no_grad()
def predict(model):
    return model.eval()(input_ids=tokens(TEXTS[0])).logits[0, -1]


if __name__ == "__main__":
    train()
