"""Fine-tune all-MiniLM-L6-v2 with LoRA on an endless stream: `python lora.py`.

It needs transformers and peft. If stopped, it continues when run again.
"""

import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gpujobs

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(NAME)


def build():
    base = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
    return get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"])).train()


def reviews(bad, good):
    """Batches of made-up reviews. Put your own DataLoader here."""
    while True:
        labels = random.choices([0, 1], k=16)
        things = random.choices(["film", "food at the hotel", "second half of the book"], k=16)
        words = [random.choice(good if label else bad) for label in labels]
        texts = [f"The {thing} was {word}." for thing, word in zip(things, words, strict=True)]
        yield {**tokenizer(texts, padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}


random.seed(0)
unseen = reviews(["terrible", "horrible", "disappointing"], ["excellent", "fantastic", "delightful"])
history = gpujobs.train_multi(
    reviews(["bad", "awful", "dull", "poor", "dreadful"], ["good", "great", "superb", "lovely", "wonderful"]),
    steps=60,
    model=build,  # each worker builds its own, so the frozen weights never travel
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), 2e-3),
    schedule="linear",
    validate=[next(unseen) for _ in range(4)],
    validate_every=20,
    metrics={"accuracy": lambda output, labels: (output.logits.argmax(1) == labels).float().mean()},
    run_dir="log/lora",  # its checkpoints hold only the adapter and the head
)
history.model.save_pretrained("log/lora-adapter")
print(f"accuracy on unseen words: {history['val_accuracy'][-1]:.3f}")
