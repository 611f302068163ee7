"""For a launcher that starts two ranks."""

import multiprocessing

import torch
import transformers
from faulty import Faulty, note


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, rows, labels):
        note(labels)
        return {"loss": torch.nn.functional.l1_loss(self.layer(rows), labels)}


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    arguments = transformers.TrainingArguments(
        "output",
        per_device_train_batch_size=4,
        num_train_epochs=2,
        dataloader_num_workers=2,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(Model(), arguments, train_dataset=Faulty()).train()
    torch.distributed.destroy_process_group()
