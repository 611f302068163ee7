"""Lightning with memsafe's loader: stop in the middle of an epoch, resume, and end with the very same weights.

python examples/train_lightning.py
"""

import tempfile

import lightning
import torch

from memsafe import DataLoader  # was: from torch.utils.data import DataLoader


class NoisyPoints(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 512

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % 2
        return torch.randn(8) + label, label


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 2)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(NoisyPoints(), 32, shuffle=True, num_workers=2)

    def training_step(self, batch: list[torch.Tensor], batch_index: int) -> torch.Tensor:
        points, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(points), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(folder: str, resume_from: str | None = None) -> torch.Tensor:
    torch.manual_seed(0)
    model = Classifier()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=10)
    trainer = lightning.Trainer(max_epochs=2, devices=1, callbacks=[saver], logger=False, enable_progress_bar=False)
    trainer.fit(model, ckpt_path=resume_from)
    return model.layer.weight


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        uninterrupted = train(folder)
        resumed = train(folder, resume_from=f"{folder}/step=10.ckpt")
    print(f"same weights after resuming at step 10 of 32: {torch.equal(uninterrupted, resumed)}")
