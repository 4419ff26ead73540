import deepspeed
import torch
from common import DEVICE, deep, join_the_group, keep, pairs

join_the_group()
model = deep()
keep(model, "first")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
config = {"train_micro_batch_size_per_gpu": 8, "gradient_clipping": 0.5}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
rows, targets = (each.to(DEVICE) for each in pairs(8, 2048).tensors)
for _ in range(4):
    engine.backward(torch.nn.functional.mse_loss(engine(rows), targets))
    engine.step()
keep(model, "last")
