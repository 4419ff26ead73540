"""A frozen VAE and a conditional U-Net of diffusers, under Accelerate."""

import parts
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel

accelerator = Accelerator(mixed_precision="bf16")
with torch.device("cuda"):
    vae = (
        AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            layers_per_block=2,
        )
        .requires_grad_(False)
        .bfloat16()
    )
    unet = UNet2DConditionModel(block_out_channels=(160, 320, 640, 640), cross_attention_dim=768)
noising = DDPMScheduler()
data = parts.loader(
    lambda g: (torch.rand(3, 512, 512, generator=g), torch.rand(77, 768, generator=g)), parts.batch_size(4)
)
unet, optimizer, data = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), 1e-5), data)
for pixels, text in data:
    latents = vae.encode(pixels.bfloat16()).latent_dist.sample()
    noise, times = torch.randn_like(latents), torch.randint(0, 1000, (len(latents),), device="cuda")
    accelerator.backward(
        F.mse_loss(unet(noising.add_noise(latents, noise, times), times, text).sample.float(), noise.float())
    )
    accelerator.clip_grad_norm_(unet.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
