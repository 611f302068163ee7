"""DistributedDataParallel on the CPU. Each rank's loader keeps to its share of the machine's memory and cores.

torchrun --nproc-per-node 2 examples/train_ddp.py
"""

import torch
import torch.distributed as dist
from torch.utils.data import Dataset, DistributedSampler

from memsafe import DataLoader  # was: from torch.utils.data import DataLoader


class NoisyLine(Dataset):
    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        position = torch.tensor([index / len(self)])
        return position, 3 * position + 0.1 * torch.randn(1)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    dataset = NoisyLine()
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, 16, sampler=sampler, num_workers=4, persistent_workers=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for positions, heights in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(positions), heights).backward()
            optimizer.step()
    if dist.get_rank() == 0:
        print(f"slope {model.module.weight.item():.1f}, learnt by {dist.get_world_size()} ranks\n{loader.plan}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
