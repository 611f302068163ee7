"""The Hugging Face Trainer builds its own loaders. One call makes them safe.

python examples/train_hugging_face.py
"""

import random
import tempfile

import datasets
import transformers

import memsafe

SEQUENCE_TOKENS, VOCABULARY_TOKENS = 16, 100


def make_dataset() -> datasets.Dataset:
    """Two classes that draw on different halves of the vocabulary."""
    draw, half = random.Random(0), VOCABULARY_TOKENS // 2
    labels = [row % 2 for row in range(512)]
    tokens = [[label * half + draw.randrange(half) for _ in range(SEQUENCE_TOKENS)] for label in labels]
    return datasets.Dataset.from_dict({"input_ids": tokens, "labels": labels})


def main() -> None:
    memsafe.install()  # The one line.
    transformers.set_seed(0)
    config = transformers.DistilBertConfig(vocab_size=VOCABULARY_TOKENS, dim=32, hidden_dim=64, n_layers=1, n_heads=2)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=32,
            num_train_epochs=2,
            learning_rate=5e-3,
            dataloader_num_workers=2,
            save_strategy="no",
            report_to=[],
        )
        model = transformers.DistilBertForSequenceClassification(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=make_dataset())
        trainer.train()
    print(trainer.callback_handler.train_dataloader.stats())


if __name__ == "__main__":
    main()
