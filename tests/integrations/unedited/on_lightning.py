"""Lightning starts the second rank itself."""

import lightning
import torch
from faulty import Faulty, note


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(Faulty(), 4, shuffle=True, num_workers=2, multiprocessing_context="fork")

    def training_step(self, batch):
        note(batch["labels"])
        return torch.nn.functional.l1_loss(self.layer(batch["rows"]), batch["labels"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, reload_dataloaders_every_n_epochs=1, **quiet
    )
    trainer.fit(Model())
